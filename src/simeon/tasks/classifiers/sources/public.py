"""Public data sets, downloaded once and checked."""

import gzip
import hashlib
import io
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
from simeon.tasks.classifiers.sources.examples import Examples, hold_out
from simeon.tasks.classifiers.sources.own import images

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
_MAX_FILE = 2**28  # bytes; more than any of these holds


def _checked(path: Path, sha256: str, opener: Callable[[Path, str], Any]) -> bytes:
    try:
        with opener(path, "rb") as file:
            content: bytes = file.read(_MAX_FILE)
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise FileError(f"{path} is not the published file: its checksum differs")
    return content


def _obtain(url: str, sha256: str, local: Path | None, opener: Callable[[Path, str], Any]) -> bytes:
    """The file's checked content: from `local` if that is given, or else from the cache."""
    path = local or user_cache_path("simeon") / url.rpartition("/")[2]
    if not local and not path.exists():
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read(_MAX_FILE)
            path.parent.mkdir(parents=True, exist_ok=True)
        except (OSError, HTTPException) as error:
            raise FileError(f"cannot download {url} ({error}); set data.path to a copy") from error
        with replacing(path) as scratch:
            scratch.write_bytes(content)
            _checked(scratch, sha256, opener)
    return _checked(path, sha256, opener)


def digits(_: Data) -> Examples:
    from sklearn.datasets import load_digits

    found = load_digits()
    return Examples(found.images[:, None].astype(np.uint8), found.target, hold_out(found.target))


def fashion_mnist(data: Data) -> Examples:
    folder = Path(data.path) if data.path else FASHION_DEBIAN if FASHION_DEBIAN.is_dir() else None
    parts = []
    for name, sha256 in FASHION_FILES.items():
        content = _obtain(f"{FASHION_URL}/{name}", sha256, folder and folder / name, gzip.open)
        values = np.frombuffer(content, np.uint8)
        parts.append(values[16:].reshape(-1, 1, 28, 28) if "images" in name else values[8:])
    return Examples.joined(*parts)


def cifar10(data: Data) -> Examples:
    """From the official binary archive, or from a folder of images."""
    if data.path and Path(data.path).is_dir():
        return images(data)
    content = _obtain(CIFAR_URL, CIFAR_SHA256, Path(data.path) if data.path else None, open)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        batches = {Path(m.name).name: file.read() for m in archive if (file := archive.extractfile(m))}
    parts = []
    for names in ([f"data_batch_{i}.bin" for i in range(1, 6)], ["test_batch.bin"]):
        # A record is a label and then three planes of pixels.
        records = np.frombuffer(b"".join(batches[name] for name in names), np.uint8).reshape(-1, 3073)
        parts += [records[:, 1:].reshape(-1, 3, 32, 32), np.array(_CIFAR_CLASSES)[records[:, 0]]]
    return Examples.joined(*parts)
