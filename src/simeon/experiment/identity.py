"""When are two experiments the same? Resuming a run or a sweep depends on the answer."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from simeon.errors import FileError
from simeon.experiment.schema import PATH_KEYS, Experiment


def identity(experiment: Experiment) -> dict[str, Any]:
    """All that decides an experiment's results. The user's own files count by content, not by place."""
    table = experiment.model_dump(mode="json")
    for section, key in PATH_KEYS:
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
