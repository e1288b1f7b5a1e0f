"""When are two experiments the same? Resuming a run or a sweep depends on the answer."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from simeon.errors import FileError
from simeon.experiment.imports import imported_files
from simeon.experiment.schema import PATH_KEYS, Experiment
from simeon.storage import digest_of, stamp_of

LEDGERS_FOLDER = ".simeon-ledgers"  # which a real site keeps with its data, and is no part of it


def identity(experiment: Experiment) -> dict[str, Any]:
    """An experiment's settings, in which the user's files and modules count by content, not by place.

    What a factory or a folder of images yields is known only by loading it: see `lab.fingerprint`.
    """
    table = experiment.model_dump(mode="json")
    for section, key in PATH_KEYS:
        value = table[section][key]
        if value is None:
            continue
        if ".py:" in value:
            file, _, function = value.rpartition(":")
            table[section][key] = f"{_described(Path(file))} {function}".strip()
            table[section][f"{key}'s imports"] = " ".join(
                map(_described, imported_files(Path(file)).values())
            )
        else:
            files = table_files(Path(value)) if table[section].get("name") == "csv" else [Path(value)]
            table[section][key] = " ".join(map(_described, files))
    return table


def table_files(path: Path) -> list[Path]:
    """The file itself, or a folder's CSV files without the litter that other programs leave."""
    if not path.is_dir():
        return [path]
    return sorted(
        file for file in path.iterdir() if file.suffix.lower() == ".csv" and file.name[0] not in ".~"
    )


def forget_digests() -> None:
    """Look at every file afresh. A folder's stamp does not show a change deep inside it."""
    _digest.cache_clear()


def _described(path: Path) -> str:
    return f"{path.name}:{_digest(path, stamp_of(path))}"


@cache
def _digest(path: Path, stamp: tuple[int, ...]) -> str:
    """Of a file's bytes, or of the names and sizes in a folder of images."""
    if not path.is_dir():
        return digest_of(path)
    try:
        files = (file for file in path.rglob("*.*") if LEDGERS_FOLDER not in file.parts)
        listing = sorted((str(file.relative_to(path)), file.stat().st_size) for file in files)
    except OSError as error:
        raise FileError(f"cannot read {error.filename}: {error.strerror}") from error
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
