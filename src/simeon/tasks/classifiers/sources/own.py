"""The user's own arrays, images and torch data sets."""

import hashlib
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from simeon.errors import FileError, SettingError
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.examples import Examples, hold_out
from simeon.tasks.loading import load_factory
from simeon.types import Array

_SPLIT = "x_train", "y_train", "x_test", "y_test"


def _examples(parts: list[Array], source: str | None) -> Examples:
    """From (x, y), of which a fifth is held out, or from (x_train, y_train, x_test, y_test)."""
    for inputs, labels in zip(parts[::2], parts[1::2], strict=True):
        if inputs.ndim < 2 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
            raise SettingError(f"{source}: inputs {inputs.shape} need one label each, not {labels.shape}")
    if len({(inputs.shape[1:], inputs.dtype == np.uint8) for inputs in parts[::2]}) > 1:
        kinds = " and ".join(f"{inputs.dtype} {inputs.shape[1:]}" for inputs in parts[::2])
        raise SettingError(f"{source}: training and test inputs differ: {kinds}")
    parts[1::2] = [labels.reshape(-1) for labels in parts[1::2]]
    return Examples.joined(*parts) if len(parts) == 4 else Examples(parts[0], parts[1], hold_out(parts[1]))


def _read_images(folder: Path) -> tuple[Array, Array, Array]:
    """The pixels, the classes and the hashes of the file names, in the order of those hashes.

    In the order of the classes, one changed label would shift other images in and out of the training set.
    """
    endings = Image.registered_extensions()
    visible = (file for file in folder.glob("*/*") if "." not in (file.name[0], file.parent.name[0]))
    files = sorted(file for file in visible if file.suffix.lower() in endings)
    if not files:
        raise FileError(f"{folder} has no images in folders named for their classes")
    pixels = []
    for file in files:
        try:
            with Image.open(file) as image:
                if image.mode.startswith(("I", "F")):  # converting would clip them at 255
                    raise FileError(f"{file} has more than 8 bits a channel: scale such images into an .npz")
                pixels.append(np.asarray(image.convert("RGB")))
        except (OSError, Image.DecompressionBombError) as error:
            raise FileError(f"cannot read the image {file}: {error}") from error
        if pixels[-1].shape != pixels[0].shape:
            raise FileError(f"{file} and {files[0]} differ in size; all images must have one size")
    names = np.array([hashlib.sha256(os.fsencode(file.name)).hexdigest() for file in files])
    order = np.lexsort((np.array([zlib.crc32(image.tobytes()) for image in pixels]), names))
    classes = np.array([file.parent.name for file in files])
    return np.stack([pixels[i] for i in order]).transpose(0, 3, 1, 2), classes[order], names[order]


def images(data: Data) -> Examples:
    """train/CLASS/* and test/CLASS/*, or just CLASS/*."""
    root = Path(data.path or "")
    if (root / "train").is_dir():
        parts = [part for name in ("train", "test") for part in _read_images(root / name)[:2]]
        return _examples(parts, data.path)
    pixels, classes, names = _read_images(root)
    # Classes often number their files alike. Those with one name stay together, so that names alone decide.
    return Examples(pixels, classes, names < names[len(names) // 5])


def npz(data: Data) -> Examples:
    try:
        with (
            Path(data.path or "").open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
        ):
            found = {name.lower(): archive[name] for name in archive}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"cannot read {data.path}: {error}") from error
    for keys in (_SPLIT, ("x", "y")):
        if set(keys) <= set(found):
            return _examples([found[key] for key in keys], data.path)
    raise FileError(
        f"{data.path} needs the arrays x and y, or {', '.join(_SPLIT)}; it has {', '.join(found)}"
    )


def _arrays(dataset: Any, source: str | None) -> list[Array]:
    """Every (input, label) of a torch Dataset, read once."""
    pairs = list(
        dataset if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(len(dataset)))
    )
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise SettingError(f"{source}: a Dataset must hold (input, label) pairs")
    try:
        return [np.stack([np.asarray(value) for value in column]) for column in zip(*pairs, strict=True)]
    except ValueError as error:
        raise SettingError(f"{source}: the Dataset's examples must all have one shape") from error


def factory(data: Data) -> Examples:
    """A function that returns a Dataset, a training and a test Dataset, or two or four arrays."""
    made = load_factory(data.path or "")()
    parts = [
        array
        for part in (made if isinstance(made, tuple | list) else [made])
        for array in (_arrays(part, data.path) if isinstance(part, Dataset) else [np.asarray(part)])
    ]
    if len(parts) not in (2, 4):
        raise SettingError(f"{data.path} must return one or two Datasets, (x, y), or ({', '.join(_SPLIT)})")
    return _examples(parts, data.path)
