"""Public data sets, downloaded once and checked."""

import gzip
import hashlib
import io
import math
import tarfile
import urllib.request
import zlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from simeon.errors import FileError
from simeon.storage import replacing
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.tasks.classifiers.sources.images import read_images

FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
FASHION_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
# SHA-256 of the unpacked files, since distributions pack them anew.
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"  # the edition with no pickles
CIFAR_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CIFAR_CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
_CIFAR_TRAINING_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)]
_CIFAR_TEST_FILES = ["test_batch.bin"]
_CIFAR_SHAPE = 3, 32, 32
_FASHION_SHAPE = 1, 28, 28
_IDX_IMAGES_HEADER = 16  # bytes
_IDX_LABELS_HEADER = 8
_MAX_FILE = 2**28  # bytes; more than any of these holds
_TIMEOUT = 60  # seconds

Opener = Callable[[Path, str], Any]
"""`open`, or a function like it that unpacks the file."""


def digits(settings: Data) -> Examples:
    """Return scikit-learn's 8×8 handwritten digits, which need no download."""
    from sklearn.datasets import load_digits

    dataset = load_digits()
    return Examples.from_arrays([dataset.images[:, None].astype(np.uint8), dataset.target], "digits")


def fashion_mnist(settings: Data) -> Examples:
    """Return Fashion-MNIST, from the settings' folder, from Debian's package, or else from its authors.

    Raises a FileError if the published files cannot be had.
    """
    arrays = []
    for name, sha256 in FASHION_FILES.items():
        if settings.path:
            path = Path(settings.path, name)
        elif FASHION_DEBIAN.is_dir():
            path = FASHION_DEBIAN / name
        else:
            path = _download(f"{FASHION_URL}/{name}", sha256, gzip.open)
        values = np.frombuffer(_read_checked(path, sha256, gzip.open), np.uint8)
        if "images" in name:
            arrays.append(values[_IDX_IMAGES_HEADER:].reshape(-1, *_FASHION_SHAPE))
        else:
            arrays.append(values[_IDX_LABELS_HEADER:])
    return Examples.from_arrays(arrays, "fashion-mnist")


def cifar10(settings: Data) -> Examples:
    """Return CIFAR-10, from the official binary archive or from a folder of images.

    Raises a FileError if neither can be had.
    """
    if settings.path and Path(settings.path).is_dir():
        return read_images(settings)
    path = Path(settings.path) if settings.path else _download(CIFAR_URL, CIFAR_SHA256, open)
    files = _unpack(_read_checked(path, CIFAR_SHA256, open))
    arrays = []
    for names in (_CIFAR_TRAINING_FILES, _CIFAR_TEST_FILES):
        values = np.frombuffer(b"".join(files[name] for name in names), np.uint8)
        records = values.reshape(-1, 1 + math.prod(_CIFAR_SHAPE))  # a label, then three planes of pixels
        arrays.append(records[:, 1:].reshape(-1, *_CIFAR_SHAPE))
        arrays.append(np.array(_CIFAR_CLASSES)[records[:, 0]])
    return Examples.from_arrays(arrays, "cifar10")


def _unpack(content: bytes) -> dict[str, bytes]:
    """Return a tar archive's files, by their names without folders."""
    files = {}
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for entry in archive:
            file = archive.extractfile(entry)
            if file is not None:
                files[Path(entry.name).name] = file.read()
    return files


def _read_checked(path: Path, sha256: str, opener: Opener) -> bytes:
    try:
        with opener(path, "rb") as file:
            content: bytes = file.read(_MAX_FILE)
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise FileError(f"{path} is not the published file: its checksum differs")
    return content


def _download(url: str, sha256: str, opener: Opener) -> Path:
    """Return the file's place in the cache, having fetched and checked it unless it was there."""
    path = user_cache_path("simeon") / url.rpartition("/")[2]
    if path.exists():
        return path
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            content = response.read(_MAX_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, HTTPException) as error:
        raise FileError(f"cannot download {url} ({error}); set data.path to a copy") from error
    with replacing(path) as scratch:
        scratch.write_bytes(content)
        _read_checked(scratch, sha256, opener)
    return path
