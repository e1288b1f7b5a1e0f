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
from simeon.arrays.state_dicts import KeyPath, find_state_dict, weights_outside
from simeon.arrays.tensors import as_array, check_tensor_count, extended_dtype, is_torch, label, to_torch
from simeon.arrays.torch_internals import EXTRA_STATE
from simeon.errors import FileError, ModelError, SimeonError
from simeon.extras import require
from simeon.storage import replacing

StateDict = dict[str, Any]
"""Arrays by name. What NumPy cannot hold, such as a module's extra state, stays as it was saved."""

# The dtypes by their codes in a safetensors header: those that NumPy has, and those that it lacks.
_NUMPY_DTYPES = {
    "BOOL": "?",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "I8": "<i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "U8": "<u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
}
_EXTENDED_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_OLDEST_SAFE_TORCH = "2.10"
_SPARE_BYTES = 2**27  # bytes that readers and kernels may need beyond the files' own
# A site's file may be this much larger than the median one. That leaves room for float64 beside float16, or
# for an optimiser's state, but not for a zip bomb.
_SIZE_FACTOR = 16
_SIZE_MARGIN_BYTES = 2**26
_MACHINE_ERRORS = (errno.EMFILE, errno.ENOMEM, errno.EIO)  # these are no fault of a file


@dataclass(frozen=True)
class ModelFile:
    """All that a file holds: a model's weights, and whatever was saved beside them."""

    weights: StateDict
    contents: Mapping[Any, Any] = field(default_factory=dict)
    """Everything, as it was saved. It is empty for weights that no file has held."""
    weights_path: KeyPath = ()
    """The keys that lead from the contents to the weights."""
    metadata: dict[str, str] = field(default_factory=dict)
    """The text in a safetensors header."""
    outside: StateDict = field(default_factory=dict)
    """The tensors beside the weights that could be trained ones too."""
    keeps_ties: bool = False
    """Whether this kind of file holds tied weights as one tensor, and not as equal ones."""

    @property
    def others(self) -> list[str]:
        """The names of the entries that are not weights, such as an epoch or an optimiser's state."""
        names = []
        level = self.contents
        for step in self.weights_path:
            names += [str(key) for key in level if key != step]
            level = level[step]
        names += [str(key) for key in level if str(key) not in self.weights]
        names += [key for key in self.metadata if key != "format"]
        return names


def _safetensors_dtype(name: str, code: str) -> np.dtype[Any]:
    if code in _NUMPY_DTYPES:
        return np.dtype(_NUMPY_DTYPES[code])
    if code in _EXTENDED_DTYPES:
        return extended_dtype(_EXTENDED_DTYPES[code])
    raise ModelError(f"{label(name)} holds {code} values, which cannot be read")


def _read_safetensors(path: Path) -> ModelFile:
    """Map a safetensors file into memory.

    The library checks the header, but would copy the tensors. The format packs them with no gaps at the end
    of the file, so their order and sizes locate them.
    """
    descriptions = []
    with safe_open(path, "numpy") as file:
        names = file.offset_keys()
        check_tensor_count(len(names))
        for name in names:
            tensor = file.get_slice(name)
            descriptions.append((name, tensor.get_dtype(), tensor.get_shape()))
        metadata = file.metadata() or {}
    data = np.asarray(np.memmap(path, mode="r"))
    arrays = {}
    stop = len(data)
    for name, code, shape in reversed(descriptions):
        dtype = _safetensors_dtype(name, code)
        start = stop - math.prod(shape) * dtype.itemsize
        arrays[name] = data[start:stop].view(dtype).reshape(shape)
        stop = start
    weights = {name: arrays[name] for name in names}
    return ModelFile(weights, contents=weights, metadata=metadata)


def _read_npz(path: Path) -> ModelFile:
    """Read a NumPy archive. Its arrays of numbers are the weights."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        contents = dict(archive)
    weights = {
        name: value
        for name, value in contents.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    }
    return ModelFile(weights, contents)


def _import_safe_torch(path: Path) -> Any:
    """Return torch. Raises FileError if it does not load, or is too old to read this file safely."""
    try:
        torch = require("torch", "lab")
    except (ImportError, OSError) as error:
        raise FileError(f"cannot read {path}: torch does not load, or memory is short ({error})") from error
    if torch.torch_version.TorchVersion(torch.__version__) < _OLDEST_SAFE_TORCH:
        raise FileError(
            f"cannot read {path} safely: under torch {torch.__version__}, a crafted file can run code even "
            f"with weights_only (CVE-2026-24747). Upgrade torch to {_OLDEST_SAFE_TORCH} or later, "
            "or use .safetensors files"
        )
    return torch


def _read_torch(path: Path) -> ModelFile:
    """Read a state dict, or a checkpoint that holds one, with the loader that runs no code from the file."""
    torch = _import_safe_torch(path)
    can_map = zipfile.is_zipfile(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError:
        raise ModelError("it holds something other than tensors; save the model's state_dict()") from None
    if not isinstance(checkpoint, Mapping):
        raise ModelError(f"it holds a {type(checkpoint).__name__}, not a state dict")
    weights_path, entries = find_state_dict(checkpoint)
    check_tensor_count(len(entries))
    weights = {str(key): _as_numpy(value) for key, value in entries.items() if _is_model_entry(key, value)}
    outside = {name: _as_numpy(tensor) for name, tensor in weights_outside(checkpoint, weights_path).items()}
    return ModelFile(weights, checkpoint, weights_path, outside=outside, keeps_ties=True)


def _is_model_entry(key: Hashable, value: Any) -> bool:
    """Return whether `state_dict()` could have made this entry, as opposed to a training loop's "epoch"."""
    return is_torch(value) or "." in str(key) or key == EXTRA_STATE


def _as_numpy(value: Any) -> Any:
    """Return a torch tensor as an array if NumPy can hold it, and anything else as it is."""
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
            if isinstance(value, bytes):  # a file in the archive that is no array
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
            torch.save(_with_weights(model.contents, model.weights_path, weights), file)
    except RuntimeError as error:  # how torch reports a full disk
        raise OSError(str(error)) from error


def _as_torch(value: Any) -> Any:
    """Return an array as a torch tensor, and anything else as it is."""
    if not isinstance(value, np.ndarray):
        return value
    return to_torch(value if value.flags.writeable else value.copy())


def _with_weights(contents: Any, weights_path: KeyPath, weights: StateDict) -> Any:
    """Return a copy of a checkpoint with these weights in it. Containers keep their types and attributes."""
    result = copy.copy(contents)
    if weights_path:
        key = weights_path[0]
        result[key] = _with_weights(contents[key], weights_path[1:], weights)
        return result
    original_keys = {str(key): key for key in contents}
    for name, value in weights.items():
        result[original_keys.get(name, name)] = value
    return result


class Codec(NamedTuple):
    """The reader and the writer of one kind of file.

    `write` writes straight to the path, and raises OSError if it cannot.
    """

    read: Callable[[Path], ModelFile]
    write: Callable[[Path, ModelFile], None]


SAFETENSORS = Codec(_read_safetensors, _write_safetensors)
_PYTORCH = Codec(_read_torch, _write_torch)
_CODECS = {
    ".safetensors": SAFETENSORS,
    ".npz": Codec(_read_npz, _write_npz),
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".bin": _PYTORCH,
    ".ckpt": _PYTORCH,
}


def codec(path: Path) -> Codec:
    """Return the reader and writer for a file's ending. Raises FileError if there are none."""
    if path.suffix.lower() not in _CODECS:
        raise FileError(f"{path}: a model file's name must end in one of {', '.join(_CODECS)}")
    return _CODECS[path.suffix.lower()]


def read_file(path: Path) -> ModelFile:
    """Return all that a model file holds.

    Raises ModelError if what the file holds is at fault, and FileError for trouble on this machine.
    """
    file_codec = codec(path)
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise ModelError("the file is empty")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if file_codec is _PYTORCH:
        _import_safe_torch(path)  # a torch that fails to load is no fault of the file
    try:
        return file_codec.read(path)
    except SimeonError:
        raise
    except Exception as error:  # the readers of three libraries each fail in many ways
        if isinstance(error, OSError) and error.errno in _MACHINE_ERRORS:
            raise FileError(f"cannot read {path}: {error.strerror}") from error
        if not _has_room(_unpacked_size(path) + _SPARE_BYTES):  # else the file only claims to be huge
            raise FileError(f"cannot read {path}: there is not enough memory") from None
        message = str(error) or type(error).__name__
        cause = message.splitlines()[0]
        raise ModelError(f"it is not a readable {path.suffix} file ({cause:.160})") from None


def _has_room(size: int) -> bool:
    """Return whether this many bytes could be allocated now."""
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return True


def read_model(path: Path) -> StateDict:
    """Return the weights in a model file. Raises ModelError and FileError as `read_file` does."""
    return read_file(path).weights


def write_model(path: Path, model: StateDict) -> None:
    """Replace a file, atomically, by one that holds these weights alone. Raises FileError if it cannot."""
    with replacing(path) as scratch:
        codec(path).write(scratch, ModelFile(model))


def _unpacked_size(path: Path) -> int:
    """Return how many bytes an archive says that it unpacks to, or the size of any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(entry.file_size for entry in archive.infolist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return path.stat().st_size if path.exists() else 0


def read_replies(paths: Mapping[str, Path]) -> dict[str, ModelFile | Unusable]:
    """Return each site's file, or why it does not hold a model.

    A file that is far larger than the others is unusable. Raises FileError for trouble on this machine, such
    as a lack of memory.
    """
    file_sizes = {site: _unpacked_size(path) for site, path in paths.items()}
    file_limit = _size_limit(file_sizes.values())
    replies: dict[str, ModelFile | Unusable] = {}
    for site, path in paths.items():
        if file_sizes[site] > file_limit:
            reason = f"it unpacks to {file_sizes[site]:,} bytes, far more than the other files"
            replies[site] = Unusable(reason)
        else:
            replies[site] = _read_reply(path)
        if not _has_room(_SPARE_BYTES):  # compiled libraries abort when they cannot allocate
            raise FileError(f"there is not enough memory: {len(replies):,} of {len(paths):,} files fill it")

    # Views let a small file stand for any amount of values.
    files = {site: reply for site, reply in replies.items() if isinstance(reply, ModelFile)}
    tensor_sizes = {site: _tensor_bytes(file) for site, file in files.items()}
    tensor_limit = _size_limit(tensor_sizes.values())
    for site, size in tensor_sizes.items():
        if size > tensor_limit:
            replies[site] = Unusable(f"its tensors come to {size:,} bytes, far more than the other files'")
    return replies


def _read_reply(path: Path) -> ModelFile | Unusable:
    try:
        return read_file(path)
    except ModelError as error:
        return Unusable(str(error))


def _size_limit(sizes: Collection[int]) -> int:
    """Return the most bytes that one site's file may take, given what they all take."""
    median = statistics.median_high(sizes) if sizes else 0
    return _SIZE_FACTOR * median + _SIZE_MARGIN_BYTES


def _tensor_bytes(file: ModelFile) -> int:
    entries = [*file.weights.values(), *file.outside.values()]
    return sum(entry.nbytes for entry in entries if isinstance(entry, np.ndarray))
