"""Read a TOML file into a schema, with errors that name the key."""

import hashlib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from simeon.errors import FileError, SettingError, unknown
from simeon.experiment.schema import PARTITION_KEYS, Experiment
from simeon.limits import MAX_EXTENDS, MAX_SETTINGS_BYTES

T = TypeVar("T", bound=BaseModel)
_PATHS = ("data", "path"), ("model", "factory")


def shipped() -> dict[str, Path]:
    """The example files that come with Simeon, by name."""
    folder = Path(str(resources.files("simeon.experiment"))) / "examples"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_SETTINGS_BYTES + 1)
        if len(text) > MAX_SETTINGS_BYTES:
            raise FileError(f"{path} is larger than the limit of {MAX_SETTINGS_BYTES:,} bytes")
        return tomllib.loads(text.decode("utf-8-sig"))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid TOML: {error}") from error


def locate(file: Path, folder: Path = Path()) -> Path:
    """A file of the user's, or else the example of that name."""
    return folder / file if (folder / file).is_file() else shipped().get(str(file), folder / file)


def read_table(path: Path, depth: int = 0) -> dict[str, Any]:
    """A file's settings, laid over those of the file that it `extends`."""
    table = anchored(_read_toml(path), path.parent)
    if (parent := table.pop("extends", None)) is None:
        return table
    if not isinstance(parent, str) or depth >= MAX_EXTENDS:
        raise SettingError(f"{path}: extends must name a file or an example, at most {MAX_EXTENDS} deep")
    inherited = read_table(locate(Path(parent), path.parent), depth + 1)
    if isinstance(grid := table.get("sweep"), dict) and isinstance(inherited.get("sweep"), dict):
        # An axis of the grid is replaced whole, as a list is.
        inherited["sweep"] = {axis: values for axis, values in inherited["sweep"].items() if axis not in grid}
    return merged(inherited, table)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table, less what the changes make meaningless."""
    if "name" in base and changes.get("name", base["name"]) != base["name"]:
        base = {
            key: value for key, value in base.items() if key in PARTITION_KEYS
        }  # another attack or data set
    if {"steps", "epochs"} & changes.keys():
        base = {key: value for key, value in base.items() if key not in ("steps", "epochs")}
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Settings from `key=value` strings. A value that is not TOML is taken as text."""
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
    """With the paths in it made absolute, from `folder`."""
    result = dict(table)
    for section, key in _PATHS:
        if isinstance(result.get(section), dict) and isinstance(value := result[section].get(key), str):
            result[section] = {**result[section], key: str(folder.absolute() / Path(value).expanduser())}
    return result


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models(inner)


def _keys(schema: type[BaseModel], location: Iterable[Any]) -> list[str]:
    """The keys that are allowed at a place in a file."""
    models = [schema]
    for part in location:
        tagged = [m for m in models if "name" in m.model_fields and m.model_fields["name"].default == part]
        inner = [
            i for m in models if part in m.model_fields for i in _models(m.model_fields[part].annotation)
        ]
        models = inner or tagged or models
    return list(models[0].model_fields)


def validate(schema: type[T], table: Mapping[str, Any], source: object) -> T:
    try:
        return schema.model_validate(table)
    except ValidationError as invalid:
        problems: dict[str, str] = {}
        for error in invalid.errors():
            # Pydantic adds the branch of a union to the location; keep what the file itself has.
            place, node = [], table
            for part in error["loc"]:
                if (isinstance(node, dict) and part in node) or (
                    isinstance(node, list) and isinstance(part, int)
                ):
                    place.append(str(part))
                    node = node[part]
            if error["type"] == "extra_forbidden":
                text = unknown("key", place[-1], _keys(schema, error["loc"][:-1]))
            elif error["type"] == "union_tag_invalid":
                text = unknown(
                    "name", error["ctx"]["tag"], error["ctx"]["expected_tags"].replace("'", "").split(", ")
                )
            elif error["type"] in ("missing", "union_tag_not_found"):
                text = f"it needs the key {error['loc'][-1] if error['type'] == 'missing' else 'name'!r}"
            elif error["type"] == "value_error":
                text = str(error["ctx"]["error"])
            elif error["type"] == "model_type":
                text = f"it should be a table, not {error['input']!r:.60}"
            else:
                text = f"{error['msg'].replace('Input', 'it')}, not {error['input']!r:.60}"
            problems.setdefault(".".join(place), text)
        lines = [f"{place}: {text}" if place else text for place, text in problems.items()]
        raise SettingError(f"{source}: " + "\n  ".join(lines[:20])) from None


def read_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    table = read_table(path)
    if "sweep" in table:
        raise SettingError(f"{path} is a sweep: give it to `simeon sweep`")
    if not table:
        raise SettingError(f"{path} sets nothing; `simeon example demo` prints a file to start from")
    return validate(Experiment, merged(table, parse_overrides(overrides)), path)


def identity(experiment: Experiment) -> dict[str, Any]:
    """All that decides an experiment's results. The user's own files count by content, not by place."""
    table = experiment.model_dump(mode="json")
    for section, key in _PATHS:
        if (value := table[section][key]) is not None:
            file, _, function = value.rpartition(":") if ".py:" in value else (value, "", "")
            files = table_files(Path(file)) if table[section].get("name") == "csv" else [Path(file)]
            try:
                digests = [f"{path.name}:{_digest(path, path.stat().st_ctime_ns)}" for path in files]
            except OSError as error:
                raise FileError(f"cannot read {error.filename}: {error.strerror}") from error
            table[section][key] = " ".join([*digests, function]).strip()
    return table


def table_files(path: Path) -> list[Path]:
    """The file itself, or a folder's CSV files without the litter that other programs leave."""
    if not path.is_dir():
        return [path]
    return sorted(
        file for file in path.iterdir() if file.suffix.lower() == ".csv" and file.name[0] not in ".~"
    )


@cache
def _digest(path: Path, changed: int) -> str:
    """Of a file's bytes, or of the names and sizes in a folder of images."""
    if path.is_dir():
        listing = sorted((str(p.relative_to(path)), p.stat().st_size) for p in path.rglob("*.*"))
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
