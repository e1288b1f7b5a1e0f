"""Where examples come from."""

from collections.abc import Callable

from simeon.experiment.schema import Data
from simeon.lab.sources import own, public, tables
from simeon.lab.sources.examples import Examples

SOURCES: dict[str, Callable[[Data], Examples]] = {
    "digits": public.digits,
    "fashion-mnist": public.fashion_mnist,
    "cifar10": public.cifar10,
    "images": own.images,
    "npz": own.npz,
    "factory": own.factory,
    "csv": tables.tables,
}
