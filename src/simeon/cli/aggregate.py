"""`simeon aggregate`: one round over model files."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from simeon.aggregator import Aggregator, Result
from simeon.cli.terminal import errors, output, plain, print_table
from simeon.errors import FileError, ModelError, SettingError, unknown
from simeon.models.files import codec, read_model, read_replies, write_model
from simeon.models.screening import check_client_count
from simeon.rules.names import resolve, title


def aggregate(
    files: Annotated[
        list[str], typer.Argument(help="Each site's .safetensors, .npz or .pt file, or NAME=FILE.")
    ],
    out: Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")],
    base: Annotated[Path | None, typer.Option(help="The model that the sites started from.")] = None,
    rule: Annotated[str | None, typer.Option(help="The rule's name.", show_default="simeon")] = None,
    f: Annotated[int | None, typer.Option("-f", "--f", help="The most sites that may be faulty.")] = None,
    state: Annotated[
        Path | None, typer.Option(help="A file that keeps the rule's memory between rounds.")
    ] = None,
    size: Annotated[
        list[str] | None, typer.Option(help="NAME=COUNT: a site's amount of data, vouched for.")
    ] = None,
    ban: Annotated[
        list[str] | None, typer.Option(help="Leave this site out, now and in later rounds.")
    ] = None,
    forget: Annotated[list[str] | None, typer.Option(help="Drop this site's history, and any ban.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Combine sites' model files into one, and say who counted."""
    check_client_count(len(files))
    sites = _name_sites(files)
    _check_paths(sites, base, out, state)
    aggregator = _open(rule, f, state)
    sizes = dict(map(_parse_size, size or []))
    for name in [*sizes, *(ban or []), *(forget or [])]:
        if name not in sites and name not in aggregator.known:
            raise SettingError(unknown("site", name, sites))
    aggregator.sizes = {**aggregator.sizes, **sizes}
    for name in forget or []:
        aggregator.forget(name)
    for name in ban or []:
        aggregator.ban(name)

    _allow_open_files(len(sites))
    inputs = [*sites.values(), *([base] if base else [])]
    before = _stamps(inputs)
    try:
        start = read_model(base) if base else None
    except ModelError as error:
        raise ModelError(f"the base model {base} is unusable: {error}") from None
    result = (aggregator.aggregate if state else aggregator.preview)(read_replies(sites), base=start)
    # The files are mapped and read twice: one that changed could have shown the rule other values.
    if changed := [path for path, stamp in _stamps(inputs).items() if stamp != before[path]]:
        raise FileError(f"{changed[0]} changed while it was being read; nothing was written")
    write_model(out, result.value)
    if state:  # last, so that a round that fails is never remembered
        aggregator.save(state)
    _show(result, list(sites), title(aggregator.rule), out, as_json)


def _name_sites(files: Sequence[str]) -> dict[str, Path]:
    """A site is called by its file's stem or, where those are all one, by the folder that differs."""
    named = [(None, Path(file)) if "=" not in file or Path(file).exists() else _split(file) for file in files]
    parts = [path.absolute().with_suffix("").parts[::-1] for name, path in named if name is None]
    if len(parts) > 1 and len({p[0] for p in parts}) == 1:
        level = next((i for i, column in enumerate(zip(*parts, strict=False)) if len(set(column)) > 1), 0)
    else:
        level = 0
    found = iter(parts)
    names = [next(found)[level] if name is None else name for name, _ in named]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SettingError(f"two files would both be the site {twice[0]!r}: give each as NAME=FILE")
    return {name: path for name, (_, path) in zip(names, named, strict=True)}


def _split(assignment: str) -> tuple[str | None, Path]:
    name, _, file = assignment.partition("=")
    return name, Path(file)


def _parse_size(assignment: str) -> tuple[str, float]:
    name, _, count = assignment.rpartition("=")
    try:
        return name, float(count)
    except ValueError:
        raise SettingError(f"--size takes NAME=COUNT, not {assignment!r}") from None


def _check_paths(sites: dict[str, Path], base: Path | None, out: Path, state: Path | None) -> None:
    """Refuse before any work what would fail after it, or overwrite an input."""
    for path in (*sites.values(), out):
        codec(path)
    roles = {os.path.realpath(path): f"the site {name!r}" for name, path in sites.items()}
    if len(roles) < len(sites):
        raise SettingError("one file is given for two sites")
    # The output may replace the base, which is how one round follows another.
    for paths in ({"the base": base, "the output": out}, {"the state": state}):
        real = {os.path.realpath(path): (role, path) for role, path in paths.items() if path}
        for place, (role, path) in real.items():
            if place in roles:
                raise SettingError(f"{path} is both {role} and {roles[place]}")
        roles |= {place: role for place, (role, _) in real.items()}
    for path in (out, *([state] if state else [])):
        if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
            raise FileError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def _open(rule: str | None, f: int | None, state: Path | None) -> Aggregator:
    if state is None or not state.exists():
        return Aggregator(rule or "simeon", f=f)
    if rule is None and f is not None:
        raise SettingError(f"{state} has its own rule and f; give --rule too, or leave out -f")
    return Aggregator.load(state, resolve(rule, f) if rule else None)


def _allow_open_files(count: int) -> None:
    """Each mapped file holds a descriptor, and the usual allowance is 1,024."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + 256), hard))


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    try:
        return {path: ((s := path.stat()).st_size, s.st_ctime_ns) for path in paths}
    except OSError as error:
        raise FileError(f"cannot read {error.filename}: {error.strerror}") from error


def _show(result: Result, sites: Sequence[str], rule: str, out: Path, as_json: bool) -> None:
    if as_json:
        facts = {
            key: getattr(result, key) for key in ("weights", "rejected", "reasons", "alarm", "iterations")
        }
        print(json.dumps({"version": 1, "rule": rule, "output": str(out), **facts}, indent=2))
        return
    rows = []
    for site in sites:
        weight = "used" if result.weights is None else f"{result.weights.get(site, 0):.1%}"
        note = result.rejected.get(site) or result.reasons.get(site, "")
        rows.append([site, "left out" if site in result.rejected else weight, note])
    print_table(["site", "weight", ""], rows, left=(0, 2))
    if result.alarm:
        errors.print(f"alarm: {result.alarm}")
    output.print(
        plain(f"Wrote {out}: {rule} over {len(sites) - len(result.rejected)} of {len(sites)} sites.")
    )
