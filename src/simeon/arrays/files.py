"""Model files: .safetensors, .npz and .pt. Nothing is unpickled, and large files are mapped, not read."""

import copy
import errno
import math
import mmap
import pickle
import statistics
import warnings
import zipfile
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from simeon.arrays.screening import Unusable
from simeon.arrays.state_dicts import find_state_dict, weights_outside
from simeon.arrays.tensors import as_array, extended_dtype, is_torch, label, to_torch
from simeon.errors import FileError, ModelError, SimeonError
from simeon.extras import require
from simeon.limits import MAX_TENSORS
from simeon.storage import replacing

Weights = dict[str, Any]
"""Arrays by name. What NumPy cannot hold, such as a module's extra state, stays as it was saved."""

_DTYPES: dict[str, np.dtype[Any]] = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "fiu"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_EXTENDED_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_SAFE_TORCH = "2.10"
_SPARE_MEMORY = 2**27  # bytes that readers and kernels may need beyond the files' own


@dataclass(frozen=True)
class ModelFile:
    """All that a file holds: a model's weights, and whatever was saved beside them."""

    weights: Weights
    contents: Mapping[Any, Any] = field(default_factory=dict)
    """Everything, as it was saved. It is empty for weights that no file has held."""
    place: tuple[Hashable, ...] = ()
    """The keys that lead from the contents to the weights."""
    metadata: dict[str, str] = field(default_factory=dict)
    """A safetensors header's."""
    outside: Weights = field(default_factory=dict)
    """The tensors beside the weights that could be trained ones too."""
    keeps_ties: bool = False
    """Whether this kind of file holds tied weights as one tensor, and not as equal ones."""

    @property
    def others(self) -> list[str]:
        """The names of the entries that are not weights, such as an epoch or an optimiser's state."""
        names = []
        level = self.contents
        for step in self.place:
            names += [str(key) for key in level if key != step]
            level = level[step]
        names += [str(key) for key in level if str(key) not in self.weights]
        return names + [key for key in self.metadata if key != "format"]


def _dtype(name: str, code: str) -> np.dtype[Any]:
    if code in _DTYPES:
        return _DTYPES[code]
    if code not in _EXTENDED_DTYPES:
        raise ModelError(f"{label(name)} holds {code} values, which cannot be read")
    return extended_dtype(_EXTENDED_DTYPES[code])


def _read_safetensors(path: Path) -> ModelFile:
    # The library checks the header, but copies tensors. The format packs them with no gaps
    # at the end of the file, so their order and sizes locate them.
    with safe_open(path, "numpy") as file:
        names = file.offset_keys()
        if len(names) > MAX_TENSORS:
            raise ModelError(f"it has {len(names):,} tensors; the limit is {MAX_TENSORS:,}")
        slices = zip(names, map(file.get_slice, names), strict=True)
        parts = [(name, part.get_dtype(), part.get_shape()) for name, part in slices]
        metadata = file.metadata() or {}
    data = np.asarray(np.memmap(path, mode="r"))
    arrays = {}
    stop = len(data)
    for name, code, shape in reversed(parts):
        dtype = _dtype(name, code)
        start = stop - math.prod(shape) * dtype.itemsize
        arrays[name] = data[start:stop].view(dtype).reshape(shape)
        stop = start
    weights = {name: arrays[name] for name in names}
    return ModelFile(weights, weights, metadata=metadata)


def _read_npz(path: Path) -> ModelFile:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        contents = dict(archive)
    weights = {
        name: value
        for name, value in contents.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    }
    return ModelFile(weights, contents)


def _safe_torch(path: Path) -> Any:
    try:
        torch = require("torch", "lab")
    except (ImportError, OSError) as error:
        raise FileError(f"cannot read {path}: torch does not load, or memory is short ({error})") from error
    if torch.torch_version.TorchVersion(torch.__version__) < _SAFE_TORCH:
        raise FileError(
            f"cannot read {path} safely: under torch {torch.__version__}, a crafted file can run code even "
            f"with weights_only (CVE-2026-24747). Upgrade torch to {_SAFE_TORCH} or later, "
            "or use .safetensors files"
        )
    return torch


def _read_torch(path: Path) -> ModelFile:
    torch = _safe_torch(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ModelError("it holds something other than tensors; save the model's state_dict()") from None
    if not isinstance(saved, Mapping):
        raise ModelError(f"it holds a {type(saved).__name__}, not a state dict")
    place, entries = find_state_dict(saved)
    if len(entries) > MAX_TENSORS:
        raise ModelError(f"it has {len(entries):,} tensors; the limit is {MAX_TENSORS:,}")
    weights = {str(key): _as_numpy(value) for key, value in entries.items() if _is_model_entry(key, value)}
    outside = {name: _as_numpy(tensor) for name, tensor in weights_outside(saved, place).items()}
    return ModelFile(weights, saved, place, outside=outside, keeps_ties=True)


def _is_model_entry(key: Hashable, value: Any) -> bool:
    """Whether `state_dict()` could have made this entry, as opposed to a training loop's "epoch"."""
    return is_torch(value) or "." in str(key) or key == "_extra_state"


def _as_numpy(value: Any) -> Any:
    try:
        return as_array(None, value) if is_torch(value) else value
    except ModelError:  # sparse or quantised
        return value


def _write_safetensors(path: Path, model: ModelFile) -> None:
    entries = {**model.contents, **model.weights}
    for name, value in entries.items():
        if not isinstance(value, np.ndarray):
            raise OSError(f".safetensors holds only dense tensors, and {label(name)} is not one; use .pt")
    arrays = {name: np.asarray(array, order="C") for name, array in entries.items()}
    save_file(arrays, path, model.metadata or {"format": "pt"})  # Transformers wants a format


def _write_npz(path: Path, model: ModelFile) -> None:
    for name, value in model.weights.items():
        if not isinstance(value, np.ndarray):
            raise OSError(f".npz holds only dense arrays, and {label(name)} is not one; use .pt")
        if value.dtype.name in _EXTENDED_DTYPES.values():
            raise OSError(f".npz has no {value.dtype.name}; use .safetensors or .pt")
    # np.savez would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in {**model.contents, **model.weights}.items():
            if isinstance(value, bytes):  # a member of the archive that is no array
                archive.writestr(zipfile.ZipInfo(name), value)
                continue
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, value, allow_pickle=False)


def _write_torch(path: Path, model: ModelFile) -> None:
    torch = require("torch", "lab")
    converted = {id(value): _as_torch(value) for value in model.weights.values()}  # tied weights stay tied
    weights = {name: converted[id(value)] for name, value in model.weights.items()}
    try:
        with path.open("wb") as file:
            torch.save(_with_weights(model.contents, model.place, weights), file)
    except RuntimeError as error:  # how torch reports a full disk
        raise OSError(str(error)) from error


def _as_torch(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return to_torch(value if value.flags.writeable else value.copy())


def _with_weights(contents: Any, place: tuple[Hashable, ...], weights: Weights) -> Any:
    """A copy of a checkpoint with these weights in it. Its containers keep their types and attributes."""
    changed = copy.copy(contents)
    if place:
        changed[place[0]] = _with_weights(contents[place[0]], place[1:], weights)
        return changed
    keys = {str(key): key for key in contents}
    for name, value in weights.items():
        changed[keys.get(name, name)] = value
    return changed


class Codec(NamedTuple):
    """One kind of file. `write` writes straight to the path, and raises OSError if it cannot."""

    read: Callable[[Path], ModelFile]
    write: Callable[[Path, ModelFile], None]


SAFETENSORS = Codec(_read_safetensors, _write_safetensors)
_TORCH = Codec(_read_torch, _write_torch)
_CODECS = {".safetensors": SAFETENSORS, ".npz": Codec(_read_npz, _write_npz)} | dict.fromkeys(
    (".pt", ".pth", ".bin", ".ckpt"), _TORCH
)


def codec(path: Path) -> Codec:
    """The reader and writer for a file's ending."""
    if path.suffix.lower() not in _CODECS:
        raise FileError(f"{path}: a model file's name must end in one of {', '.join(_CODECS)}")
    return _CODECS[path.suffix.lower()]


def read_file(path: Path) -> ModelFile:
    """Raises ModelError for what the file holds, and FileError for trouble on this machine."""
    kind = codec(path)
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise ModelError("the file is empty")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if kind is _TORCH:
        _safe_torch(path)  # a torch that fails to load is no fault of the file
    try:
        return kind.read(path)
    except SimeonError:
        raise
    except Exception as error:  # the readers of three libraries each fail in many ways
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENOMEM, errno.EIO):
            raise FileError(f"cannot read {path}: {error.strerror}") from error
        if not _has_room(_unpacked_size(path) + _SPARE_MEMORY):  # else the file only claims to be huge
            raise FileError(f"cannot read {path}: there is not enough memory") from None
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise ModelError(f"it is not a readable {path.suffix} file ({cause:.160})") from None


def _has_room(size: int) -> bool:
    """Whether this many bytes could be allocated now."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return True


def read_model(path: Path) -> Weights:
    """The weights in a file. It raises as `read_file` does."""
    return read_file(path).weights


def write_model(path: Path, model: Weights) -> None:
    """Replace a file, atomically, by one that holds these weights alone."""
    with replacing(path) as scratch:
        codec(path).write(scratch, ModelFile(model))


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(entry.file_size for entry in archive.infolist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return path.stat().st_size if path.exists() else 0


def read_replies(paths: Mapping[str, Path]) -> dict[str, ModelFile | Unusable]:
    """Each site's file, or why it does not hold a model."""
    sizes = {site: _unpacked_size(path) for site, path in paths.items()}
    budget = _budget(sizes.values())
    replies: dict[str, ModelFile | Unusable] = {}
    for site, path in paths.items():
        try:
            if sizes[site] > budget:
                raise ModelError(f"it unpacks to {sizes[site]:,} bytes, far more than the other files")
            replies[site] = read_file(path)
        except ModelError as error:
            replies[site] = Unusable(str(error))
        if not _has_room(_SPARE_MEMORY):  # compiled libraries abort when they cannot allocate
            raise FileError(f"there is not enough memory: {len(replies):,} of {len(paths):,} files fill it")
    # Views let a small file stand for any amount of values.
    sizes = {site: _tensor_bytes(file) for site, file in replies.items() if isinstance(file, ModelFile)}
    budget = _budget(sizes.values())
    return replies | {
        site: Unusable(f"its tensors come to {size:,} bytes, far more than the other files'")
        for site, size in sizes.items()
        if size > budget
    }


def _budget(sizes: Collection[int]) -> int:
    """Room for float64 beside float16, or for an optimiser's state, but not for a zip bomb."""
    return 16 * statistics.median_high(sizes or [0]) + 2**26


def _tensor_bytes(file: ModelFile) -> int:
    entries = [*file.weights.values(), *file.outside.values()]
    return sum(entry.nbytes for entry in entries if isinstance(entry, np.ndarray))
