"""Where examples come from."""

from collections.abc import Callable

from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources import own, public, tables
from simeon.tasks.classifiers.sources.examples import Examples

SOURCES: dict[str, Callable[[Data], Examples]] = {
    "digits": public.digits,
    "fashion-mnist": public.fashion_mnist,
    "cifar10": public.cifar10,
    "images": own.images,
    "npz": own.npz,
    "factory": own.factory,
    "csv": tables.tables,
}
