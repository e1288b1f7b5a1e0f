"""Read the user's arrays, from an .npz file or from a function of theirs."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from simeon.errors import FileError, SettingError
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.tasks.loading import load_factory
from simeon.types import Array

_WHOLE = "x", "y"
_SPLIT = "x_train", "y_train", "x_test", "y_test"


def read_npz(settings: Data) -> Examples:
    """Read an archive of x and y, or of x_train, y_train, x_test and y_test. Raises a FileError otherwise."""
    path = settings.path or ""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name.lower(): archive[name] for name in archive}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    for names in (_SPLIT, _WHOLE):
        if all(name in arrays for name in names):
            return Examples.from_arrays([arrays[name] for name in names], path)
    raise FileError(f"{path} needs the arrays x and y, or {', '.join(_SPLIT)}; it has {', '.join(arrays)}")


def read_factory(settings: Data) -> Examples:
    """Call a function that returns a Dataset, a training and a test Dataset, or two or four arrays.

    Raises a SettingError if it returns anything else.
    """
    factory = settings.path or ""
    result = load_factory(factory)()
    parts = result if isinstance(result, tuple | list) else [result]
    arrays = []
    for part in parts:
        if isinstance(part, Dataset):
            arrays += _inputs_and_labels(part, factory)
        else:
            arrays.append(np.asarray(part))
    if len(arrays) not in (len(_WHOLE), len(_SPLIT)):
        raise SettingError(f"{factory} must return one or two Datasets, (x, y), or ({', '.join(_SPLIT)})")
    return Examples.from_arrays(arrays, factory)


def _inputs_and_labels(dataset: Any, factory: str) -> list[Array]:
    """Read every (input, label) of a torch Dataset once, and return them as two arrays."""
    if isinstance(dataset, IterableDataset):
        pairs = list(dataset)
    else:
        pairs = [dataset[index] for index in range(len(dataset))]
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise SettingError(f"{factory}: a Dataset must hold (input, label) pairs")
    try:
        inputs = np.stack([np.asarray(pair[0]) for pair in pairs])
        labels = np.stack([np.asarray(pair[1]) for pair in pairs])
    except ValueError as error:
        raise SettingError(f"{factory}: the Dataset's examples must all have one shape") from error
    return [inputs, labels]
