"""Where examples come from. Each source gives (train inputs, train labels, test inputs, test labels)."""

import gzip
import hashlib
import urllib.request
import zipfile
import zlib
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from simeon.errors import FileError, SettingError
from simeon.lab.factories import load_factory
from simeon.storage import replacing
from simeon.types import Array

Split = tuple[Array, Array, Array, Array]

FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
FASHION_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
# SHA-256 of the unpacked files, since distributions pack them anew.
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MAX_FILE = 2**26  # bytes; more than any of those holds
_NPZ_KEYS = "x_train", "y_train", "x_test", "y_test"


def _hold_out(inputs: Array, labels: Array) -> Split:
    """A fixed fifth of the examples becomes the test set."""
    test = np.random.default_rng(0).permutation(len(labels)) < len(labels) // 5
    return inputs[~test], labels[~test], inputs[test], labels[test]


def digits(_: str | None) -> Split:
    from sklearn.datasets import load_digits

    found = load_digits()
    return _hold_out(found.images[:, None].astype(np.uint8), found.target)


def _unpack(path: Path, name: str) -> bytes:
    try:
        with gzip.open(path) as file:
            content = file.read(_MAX_FILE)
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read Fashion-MNIST's {name} in {path.parent}: {error}") from error
    if hashlib.sha256(content).hexdigest() != FASHION_FILES[name]:
        raise FileError(f"{name} in {path.parent} is not Fashion-MNIST's: its checksum differs")
    return content


def _download(path: Path) -> None:
    try:
        with urllib.request.urlopen(f"{FASHION_URL}/{path.name}", timeout=60) as response:
            content = response.read(_MAX_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"cannot download Fashion-MNIST ({error}); set data.path to a folder with its four .gz files, "
            "or install Debian's dataset-fashion-mnist"
        ) from error
    with replacing(path) as scratch:
        scratch.write_bytes(content)
        _unpack(scratch, path.name)


def fashion_mnist(path: str | None) -> Split:
    cache = user_cache_path("simeon") / "fashion-mnist"
    folder = Path(path) if path else FASHION_DEBIAN if FASHION_DEBIAN.is_dir() else cache
    parts = []
    for name in FASHION_FILES:
        if folder == cache and not (folder / name).exists():
            _download(folder / name)
        content = np.frombuffer(_unpack(folder / name, name), np.uint8)
        parts.append(content[16:].reshape(-1, 1, 28, 28) if "images" in name else content[8:])
    return parts[0], parts[1], parts[2], parts[3]


def _read_images(folder: Path) -> tuple[Array, Array]:
    from PIL import Image

    endings = Image.registered_extensions()
    files = sorted(
        file
        for file in folder.glob("*/*")
        if file.suffix.lower() in endings
        and not (file.name.startswith(".") or file.parent.name.startswith("."))
    )
    if not files:
        raise FileError(f"{folder} has no images in folders named for their classes")
    images = []
    for file in files:
        try:
            with Image.open(file) as image:
                images.append(np.asarray(image.convert("RGB")))
        except (OSError, Image.DecompressionBombError) as error:
            raise FileError(f"cannot read the image {file}: {error}") from error
        if images[-1].shape != images[0].shape:
            raise FileError(f"{file} and {files[0]} differ in size; all images must have one size")
    return np.stack(images).transpose(0, 3, 1, 2), np.array([file.parent.name for file in files])


def images(path: str | None) -> Split:
    """train/CLASS/* and test/CLASS/*, or else CLASS/* with a fifth held out."""
    folder = Path(path or "")
    if (folder / "train").is_dir():
        return *_read_images(folder / "train"), *_read_images(folder / "test")
    return _hold_out(*_read_images(folder))


def npz(path: str | None) -> Split:
    """The arrays x_train, y_train, x_test and y_test, or else x and y with a fifth held out."""
    try:
        with Path(path or "").open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            found = {name.lower(): archive[name] for name in archive}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    for keys in (_NPZ_KEYS, ("x", "y")):
        if set(keys) <= set(found):
            return _split([found[key] for key in keys], path)
    raise FileError(f"{path} needs the arrays x and y, or {', '.join(_NPZ_KEYS)}; it has {', '.join(found)}")


def factory(path: str | None) -> Split:
    """A function that returns (x, y), or (x_train, y_train, x_test, y_test)."""
    parts = load_factory(path or "")()
    if not isinstance(parts, tuple | list) or len(parts) not in (2, 4):
        raise SettingError(f"{path} must return (x, y) or ({', '.join(_NPZ_KEYS)})")
    return _split([np.asarray(part) for part in parts], path)


def _split(parts: list[Array], source: str | None) -> Split:
    for inputs, labels in zip(parts[::2], parts[1::2], strict=True):
        if inputs.ndim < 2 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
            raise SettingError(
                f"{source}: inputs {inputs.shape} need one label each, and the labels are {labels.shape}"
            )
    parts[1::2] = [labels.reshape(-1) for labels in parts[1::2]]
    return _hold_out(*parts) if len(parts) == 2 else (parts[0], parts[1], parts[2], parts[3])


SOURCES = {"digits": digits, "fashion-mnist": fashion_mnist, "images": images, "npz": npz, "factory": factory}
