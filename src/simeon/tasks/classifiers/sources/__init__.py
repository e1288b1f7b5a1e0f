"""Where examples come from: a reader for each `data.name`."""

from collections.abc import Callable

from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources import arrays, images, public, tables
from simeon.tasks.classifiers.sources.examples import Examples

SOURCES: dict[str, Callable[[Data], Examples]] = {
    "digits": public.digits,
    "fashion-mnist": public.fashion_mnist,
    "cifar10": public.cifar10,
    "images": images.read_images,
    "npz": arrays.read_npz,
    "factory": arrays.read_factory,
    "csv": tables.read_tables,
}
