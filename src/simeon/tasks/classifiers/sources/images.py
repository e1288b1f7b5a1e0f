"""Read the user's images, from folders that are named for their classes."""

import hashlib
import os
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from simeon.errors import FileError
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.examples import TEST_EVERY, Examples
from simeon.types import Array


def read_images(settings: Data) -> Examples:
    """Read train/CLASS/* and test/CLASS/*, or just CLASS/*, of which about a fifth is held out.

    Raises a FileError unless there are images, all of 8 bits a channel and of one size.
    """
    root = Path(settings.path or "")
    if (root / "train").is_dir():
        pixels, classes, _ = _read_folder(root / "train")
        test_pixels, test_classes, _ = _read_folder(root / "test")
        return Examples.from_arrays([pixels, classes, test_pixels, test_classes], settings.path)
    pixels, classes, name_hashes = _read_folder(root)
    # Classes often number their files alike. Those with one name stay together, so that names alone decide.
    test = name_hashes < name_hashes[len(name_hashes) // TEST_EVERY]
    return Examples(pixels, classes, test)


def _read_folder(folder: Path) -> tuple[Array, Array, Array]:
    """Return the pixels, the classes and the hashes of the file names, in the order of those hashes.

    In the order of the classes, one changed label would shift other images in and out of the training set.
    """
    files = _image_files(folder)
    images = []
    for file in files:
        images.append(_read_image(file))
        if images[-1].shape != images[0].shape:
            raise FileError(f"{file} and {files[0]} differ in size; all images must have one size")
    name_hashes = np.array([hashlib.sha256(os.fsencode(file.name)).hexdigest() for file in files])
    content_hashes = np.array([zlib.crc32(image.tobytes()) for image in images])
    order = np.lexsort((content_hashes, name_hashes))
    pixels = np.stack([images[index] for index in order]).transpose(0, 3, 1, 2)
    classes = np.array([file.parent.name for file in files])
    return pixels, classes[order], name_hashes[order]


def _image_files(folder: Path) -> list[Path]:
    suffixes = Image.registered_extensions()
    files = []
    for file in sorted(folder.glob("*/*")):
        is_hidden = file.name.startswith(".") or file.parent.name.startswith(".")
        if not is_hidden and file.suffix.lower() in suffixes:
            files.append(file)
    if not files:
        raise FileError(f"{folder} has no images in folders named for their classes")
    return files


def _read_image(file: Path) -> Array:
    try:
        with Image.open(file) as image:
            if image.mode.startswith(("I", "F")):  # converting would clip them at 255
                raise FileError(f"{file} has more than 8 bits a channel: scale such images into an .npz")
            return np.asarray(image.convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read the image {file}: {error}") from error
