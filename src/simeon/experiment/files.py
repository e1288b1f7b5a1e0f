"""Read a TOML file, the files that it extends, and the changes given on the command line."""

import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from simeon.errors import FileError, SettingError
from simeon.experiment.schema import PATH_KEYS, Experiment
from simeon.experiment.sites import anchored_sources
from simeon.limits import MAX_EXTENDS, MAX_SETTINGS_BYTES
from simeon.storage import read_bytes
from simeon.tasks.classifiers.settings import PARTITION_KEYS
from simeon.validation import validate


def shipped() -> dict[str, Path]:
    """Return the example files that come with Simeon, by name."""
    folder = Path(str(resources.files("simeon.experiment"))) / "examples"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def parse_table(content: bytes, path: Path) -> dict[str, Any]:
    """Return the TOML in `content`. Raises a FileError, which names the path, if it is none."""
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid TOML: {error}") from error


def locate(file: Path, folder: Path = Path()) -> Path:
    """Return a file of the user's, or else the example of that name."""
    return folder / file if (folder / file).is_file() else shipped().get(str(file), folder / file)


def read_table(path: Path, depth: int = 0) -> dict[str, Any]:
    """Return a file's settings, laid over those of the file that it `extends`."""
    table = anchored(parse_table(read_bytes(path, MAX_SETTINGS_BYTES), path), path.parent)
    parent = table.pop("extends", None)
    if parent is None:
        return table
    if not isinstance(parent, str) or depth >= MAX_EXTENDS:
        raise SettingError(f"{path}: extends must name a file or an example, at most {MAX_EXTENDS} deep")
    inherited = read_table(locate(Path(parent), path.parent), depth + 1)
    grid = table.get("sweep")
    if isinstance(grid, dict) and isinstance(inherited.get("sweep"), dict):
        # An axis of the grid is replaced whole, as a list is.
        inherited["sweep"] = {axis: values for axis, values in inherited["sweep"].items() if axis not in grid}
    return merged(inherited, table)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` laid over it, table by table, less what the changes make meaningless."""
    if "name" in base and changes.get("name", base["name"]) != base["name"]:  # another attack or data set
        base = {key: value for key, value in base.items() if key in PARTITION_KEYS}
    if {"steps", "epochs"} & changes.keys():
        base = {key: value for key, value in base.items() if key not in ("steps", "epochs")}
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the settings in `key=value` strings. A value that is not TOML is taken as text."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise SettingError(f"a setting is written key=value, as in clients.count=10, not {assignment!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        for part in reversed(key.split(".")):
            value = {part.strip(): value}
        changes = merged(changes, value)
    return anchored(changes, Path.cwd())


def anchored(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the table with its paths made absolute, from `folder`."""
    result = dict(table)
    for section, key in PATH_KEYS:
        part = result.get(section)
        if isinstance(part, dict) and isinstance(part.get(key), str):
            result[section] = {**part, key: str(folder.absolute() / Path(part[key]).expanduser())}
    for key in ("task", "start"):
        if isinstance(result.get(key), str):
            result[key] = str(folder.absolute() / Path(result[key]).expanduser())
    for key in ("sites", "test"):
        if key in result:
            result[key] = anchored_sources(result[key], folder)
    return result


def read_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    """Return the experiment in a file, with `key=value` changes. Raises a SettingError or a FileError."""
    table = read_table(path)
    if "sweep" in table:
        raise SettingError(f"{path} is a sweep: give it to `simeon sweep`")
    if not table:
        raise SettingError(f"{path} sets nothing; `simeon example demo` prints a file to start from")
    return validate(Experiment, merged(table, parse_overrides(overrides)), path)
