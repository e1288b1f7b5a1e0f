"""Lock files, write them so that a crash leaves the old one or the new, and version what we store."""

import hashlib
import json
import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from simeon.errors import FileError
from simeon.types import Array

PathLike = str | os.PathLike[str]
Contents = tuple[dict[str, Any], dict[str, Array]]
"""The header and the arrays of a stored file."""

_DIGEST_DIGITS = 16  # hexadecimal
_OWNER_ONLY_MODE = 0o600
_DEFAULT_MODE = 0o666  # less the umask
_SUSPECT_BLANK_SHARE = 0.25  # of a file's bytes; a shorter blank end is taken for honest zeros


def beside(path: PathLike, ending: str) -> Path:
    """Return the path of a hidden file that belongs to the one at `path`, whichever link names that."""
    target = Path(os.path.realpath(path))
    return target.with_name(f".{target.name}.{ending}")


def stamp_of(path: Path) -> tuple[int, ...]:
    """Return numbers that change when a file is written to or replaced. Raises FileError if it is gone."""
    try:
        status = path.stat()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    # A writer can set st_mtime back, which shows in st_ctime; but on Windows that is the time of creation.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of(path: Path) -> str:
    """Return the first 64 bits of a file's SHA-256, in hexadecimal. Raises FileError if it is unreadable."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_DIGITS]
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def locked(path: PathLike) -> Iterator[None]:
    """Wait until no other process or thread has the file locked, and keep them waiting meanwhile.

    Hold it from reading a file until its replacement is written. The file need not exist, but its folder
    must. A process that dies gives up its locks. Locking a file twice in one thread is an error.

    Raises FileError if the lock cannot be made.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileError(f"cannot write {path}: its folder is missing")
    marker = beside(target, "lock")
    lock = FileLock(marker)
    try:
        acquired_lock = lock.acquire()
    except OSError as error:
        raise FileError(f"cannot lock {path}: {error.strerror}") from error
    with acquired_lock:
        try:
            yield
        finally:
            with suppress(OSError):  # whoever waits on a marker that is gone makes a new one
                marker.unlink()


@contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """Keep other processes from writing to the folder meanwhile. Raises FileError if one is doing so."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        acquired_lock = lock.acquire(timeout=0)
    except Timeout:
        raise FileError(f"another process is writing to {folder}") from None
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from error
    with acquired_lock:
        yield


def _move_into_place(scratch: Path, path: PathLike, mode: int) -> None:
    """Rename a file over `path`, and wait until both its bytes and its new name are on disk."""
    target = Path(os.path.realpath(path))
    with scratch.open("r+b") as file:
        os.fsync(file.fileno())
    scratch.chmod(mode)
    scratch.replace(target)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


@contextmanager
def replacing(path: PathLike, private: bool = False, along_with: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk.

    A `private` file can be read only by its owner. Any other keeps the permissions of the one it replaces.
    Raises FileError if the file cannot be written.

    `along_with` is a second file, which the caller has locked and replaces meanwhile. It is put back as it
    was unless `path` is replaced too: at once after an error, and by `recover` after a crash.
    """
    scratch = beside(path, f"{secrets.token_hex(4)}.part")
    try:
        scratch.touch(_OWNER_ONLY_MODE if private else _DEFAULT_MODE)
        keeps_mode = Path(path).exists() and not private
        mode_source = Path(path) if keeps_mode else scratch
        mode = mode_source.stat().st_mode
        scratch.chmod(mode | stat.S_IWUSR)  # a private file stays private, also while it is written
        if along_with is not None:
            _prepare_undo(along_with, scratch)
        yield scratch
        _move_into_place(scratch, path, mode)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot write {path}: {cause}") from error
    finally:
        if along_with is not None:
            recover(along_with)
        if scratch.exists():
            scratch.unlink()


def _prepare_undo(path: Path, scratch: Path) -> None:
    """Keep a backup of the file, and note that it is to be put back for as long as `scratch` exists."""
    if path.exists():
        with replacing(beside(path, "old"), private=True) as backup:
            shutil.copyfile(path, backup)
    note = beside(path, "undo")
    if scratch.drive == note.drive:  # a relative path survives a move of the folder
        write_text(note, os.path.relpath(scratch, note.parent))
    else:
        write_text(note, str(scratch))


def recover(path: Path) -> None:
    """Put back a file that was replaced along with another, if the other never was.

    Lock the file first. Raises FileError if it cannot be put back.
    """
    note = beside(path, "undo")
    backup = beside(path, "old")
    try:
        if note.exists():
            scratch = note.parent / note.read_text(encoding="utf-8")
            if scratch.suffix == ".part" and scratch.exists():
                _restore(backup, path)
                scratch.unlink()
            note.unlink()
        backup.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot undo an unfinished change to {path}: {error.strerror}") from error


def _restore(backup: Path, path: Path) -> None:
    """Make a file equal to its backup. With no backup, there was no file, so remove it."""
    if not backup.exists():
        path.resolve().unlink(missing_ok=True)
    elif not path.exists() or digest_of(backup) != digest_of(path):
        copy_file(backup, path)


def copy_file(source: Path, target: Path) -> None:
    """Replace `target`, atomically, by a copy of `source`. Raises FileError if it cannot."""
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


def write_text(path: PathLike, text: str) -> None:
    """Replace a file, atomically, by this text in UTF-8. Raises FileError if it cannot."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_secret(path: PathLike, content: bytes) -> None:
    """Replace a file, atomically, by one that only its owner can read. Raises FileError if it cannot."""
    with replacing(path, private=True) as scratch:
        scratch.write_bytes(content)


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a file's bytes. Raises FileError if it cannot be read, or has more than `limit` of them."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise FileError(f"{path} is larger than the limit of {limit:,} bytes")
    return content


def write_arrays(path: PathLike, arrays: Mapping[str, Array], metadata: dict[str, str]) -> None:
    """Replace a file, atomically, by these arrays as safetensors. Raises FileError if it cannot."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as scratch:
        save_file(contiguous, scratch, metadata)


class Format:
    """A kind of stored file, which says its kind and version: a JSON table, or arrays under a JSON header.

    `migrations` maps each earlier version to a function that takes a file's contents at that version
    to the next. The contents are the table, or the pair of header and arrays. A function raises
    ValueError for contents that are damaged.
    """

    def __init__(
        self, kind: str, version: int, migrations: Mapping[int, Callable[[Any], Any]] | None = None
    ) -> None:
        self.kind = kind
        self.version = version
        migrations = migrations or {}
        self._migrations = [migrations[earlier] for earlier in range(1, version)]

    def stamp(self, header: Mapping[str, Any]) -> dict[str, Any]:
        """Return a table or header with this kind and version put first, unless it gives its own."""
        return {"format": self.kind, "version": self.version, **header}

    def upgrade(self, table: Any, path: PathLike) -> dict[str, Any]:
        """Return a table that was read from `path`, as the present version would have it.

        Raises FileError if it is of another kind, of a later version, or damaged.
        """
        version = self._version_of(table, path)
        table = self._migrate(table, version, path)
        return self.stamp(table) | {"version": self.version}

    def save(self, path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        """Replace a file, atomically, by a header, arrays and a checksum. Raises FileError if it cannot."""
        stamped = self.stamp(header)
        stamped["checksum"] = checksum(stamped, arrays)
        write_arrays(path, arrays, {"simeon": json.dumps(stamped)})

    def load(self, path: PathLike) -> Contents:
        """Return the header and arrays that `save` wrote, as the present version would have them.

        Raises FileError if the file is unreadable, of another kind, of a later version, or damaged.
        """
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                header = json.loads(metadata.get("simeon", "null"))
                version = self._version_of(header, path)
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        except OSError as error:
            raise FileError(f"cannot read the {self.kind} {path}: {error}") from error
        except (SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise FileError(f"cannot read the {self.kind} {path}, which may be damaged: {error}") from error
        # Version 1 had no checksum, so a file that has one is checked whatever version it claims.
        stored_checksum = header.pop("checksum", None)
        must_check = version > 1 or stored_checksum is not None
        if must_check and stored_checksum != checksum(header, arrays):
            raise self._damage_error(path, "its contents do not match its checksum")
        header, arrays = self._migrate((header, arrays), version, path)
        return self.stamp(header) | {"version": self.version}, arrays

    def _version_of(self, header: Any, path: PathLike) -> int:
        """Return a header's version. Raises FileError unless it is one of this kind that we can read."""
        if not isinstance(header, dict) or header.get("format") != self.kind:
            raise FileError(f"{path} is not a Simeon {self.kind}")
        version = header.get("version")
        if type(version) is not int or version < 1:
            raise self._damage_error(path, f"its version is {version!r:.40}")
        if version > self.version:
            raise FileError(
                f"{path} is a version {version} {self.kind}, and this Simeon reads up to version "
                f"{self.version}: upgrade Simeon, unless the file is damaged"
            )
        return version

    def _migrate(self, contents: Any, version: int, path: PathLike) -> Any:
        """Take contents from their version to the present one."""
        try:
            for migration in self._migrations[version - 1 :]:
                contents = migration(contents)
        except ValueError as error:
            raise self._damage_error(path, str(error)) from error
        except (KeyError, TypeError) as error:
            raise self._damage_error(path, repr(error)) from error
        return contents

    def _damage_error(self, path: PathLike, cause: str) -> FileError:
        return FileError(f"the {self.kind} {path} is damaged: {cause}")


def checksum(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    """Return the CRC-32 of a header and arrays. It finds accidents, not forgery, about as fast as a copy."""
    total = zlib.crc32(json.dumps(header).encode())
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        description = json.dumps([name, array.dtype.name, array.shape])
        total = zlib.crc32(description.encode(), total)
        total = zlib.crc32(_bytes_of(array).data, total)
    return f"{total:08x}"


def _bytes_of(array: Array) -> Array:
    """Return an array's bytes as safetensors stores them: little-endian, and in C's order."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_unchecked(*never_blank: str) -> Callable[[Contents], Contents]:
    """Return the migration from version 1, which differs only in having no checksum.

    It looks for what a failing disk leaves: a stretch of 0x00 or 0xFF. As zeros can be honest, they must fill
    the file's last quarter, and cover embedded text or an array whose name matches a `never_blank` pattern.
    """

    def migrate(contents: Contents) -> Contents:
        _, arrays = contents
        for name, array in arrays.items():
            # No arithmetic makes the NaN that has every bit set.
            if array.dtype.kind == "f" and (array.view(f"i{array.itemsize}") == -1).any():
                raise ValueError(f"{name} holds NaN")
        for name in _arrays_in_blank_end(arrays):
            is_text = arrays[name].dtype == np.uint8 and arrays[name].ndim == 1
            if is_text or any(fnmatchcase(name, pattern) for pattern in never_blank):
                raise ValueError(f"{name} has been overwritten, with all that follows it")
        return contents

    return migrate


def _arrays_in_blank_end(arrays: Mapping[str, Array]) -> list[str]:
    """Return the arrays that lie wholly in a closing stretch of 0x00 or 0xFF, if it is suspiciously long."""
    names = []
    blank_bytes = 0
    for name, array in reversed(list(arrays.items())):
        backwards = _bytes_of(array)[::-1]
        is_data = (backwards != 0x00) & (backwards != 0xFF)
        if is_data.any():
            blank_bytes += int(is_data.argmax())
            break
        blank_bytes += array.nbytes
        if array.size:
            names.append(name)
    total_bytes = sum(array.nbytes for array in arrays.values())
    return names if blank_bytes >= _SUSPECT_BLANK_SHARE * total_bytes else []


def nest(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return one part's arrays with their names under a prefix, so that parts can share a file."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def unnest(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays that `nest` put under a prefix, with the names that they had before."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}
