"""`simeon aggregate`: one round over model files."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from simeon.arrays.files import codec
from simeon.arrays.screening import check_client_count
from simeon.cli.file_round import Changes, FileRound
from simeon.cli.terminal import errors, output, plain, print_table
from simeon.errors import FileError, SettingError

_MAX_NAMED = 8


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
    _allow_open_files(len(sites))
    changes = Changes(dict(map(_parse_size, size or [])), ban or [], forget or [])
    report = FileRound(sites, base, out, state, rule, f, changes).run()
    _show(report, list(sites), out, as_json)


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


def _allow_open_files(count: int) -> None:
    """Each mapped file holds a descriptor, and the usual allowance is 1,024."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + 256), hard))


def _show(report: dict[str, Any], sites: Sequence[str], out: Path, as_json: bool) -> None:
    if report["repeat"]:
        errors.print("These files were already aggregated. This is that round again, and it counts once.")
    if report["not_kept"]:
        lost = _listed(report["not_kept"])
        errors.print(plain(f"Not kept in {out}: {lost}. Only a base of the output's own kind is kept whole."))
    if as_json:
        print(json.dumps({"version": 1, "output": str(out), **report}, indent=2))
        return
    weights = report["weights"]
    rejected = report["rejected"]
    rows = []
    for site in sites:
        weight = "used" if weights is None else f"{weights.get(site, 0):.1%}"
        note = rejected.get(site) or report["reasons"].get(site, "")
        rows.append([site, "left out" if site in rejected else weight, note])
    print_table(["site", "weight", ""], rows, left=(0, 2))
    if report["alarm"]:
        errors.print(f"alarm: {report['alarm']}")
    if report["kept"]:
        output.print(plain(f"Kept as in the base, not aggregated: {_listed(report['kept'])}."))
    done = f"{out} holds" if report["repeat"] else f"Wrote {out}:"
    output.print(plain(f"{done} {report['rule']} over {len(sites) - len(rejected)} of {len(sites)} sites."))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(f"{name:.80}" for name in names[:_MAX_NAMED]) + more
