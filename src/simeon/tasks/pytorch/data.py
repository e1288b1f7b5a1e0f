"""A site's data as PyTorch loaders, and the batches that a round takes from them."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from simeon.arrays.tensors import as_array
from simeon.errors import SettingError
from simeon.privacy.dp.batches import leaves
from simeon.privacy.dp.snapshot import seed_generators, seeded_generators
from simeon.tasks.hashing import short_hash
from simeon.types import Array

Loader = DataLoader[Any]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SiteData:
    """The loaders that a site trains on and is evaluated on. They may be the same."""

    training: Loader
    evaluation: Loader

    @classmethod
    def of(cls, data: Any, batch_size: int) -> "SiteData":
        """Return the loaders of a DataLoader, a data set or a pair of them, or raise a SettingError."""
        if _is_several(data) and not _is_pair(data):
            raise SettingError(
                f"a site's data is one data set or a pair, (training, evaluation), and this has {len(data)}. "
                "Give a test set to the run, as test="
            )
        training, evaluation = data if _is_pair(data) else [data, data]
        return cls(
            _loader(training, batch_size, shuffle=True), _loader(evaluation, batch_size, shuffle=False)
        )


def _is_several(data: Any) -> bool:
    """Return whether this is a tuple or a list of data sets, and not of records."""
    if not isinstance(data, tuple | list) or not data:
        return False
    if isinstance(data[0], list):  # a record may be a list as well, but not of whole records
        return isinstance(data, tuple) and all(isinstance(item, tuple | Mapping) for item in data[0])
    return isinstance(data[0], DataLoader | Dataset)


def _is_pair(data: Any) -> bool:
    """A list is itself a data set, unless it holds two, as `random_split` returns."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return isinstance(data, tuple) or all(isinstance(part, DataLoader | Dataset) for part in data)


def _loader(data: Any, batch_size: int, shuffle: bool) -> Loader:
    if isinstance(data, DataLoader):
        loader = data
    elif isinstance(data, IterableDataset):
        loader = DataLoader(data, batch_size)
    elif _is_dataset(data):
        loader = DataLoader(data, batch_size, shuffle=shuffle and len(data) > 0)
    else:
        raise SettingError(
            "a site's data is a DataLoader, a Dataset, or a pair of them for training and evaluation, not "
            f"of type {type(data).__name__}. Put tensors in a TensorDataset(inputs, targets)"
        )
    if batch_count(loader) == 0:
        raise empty_loader_error(loader)
    return loader


def _is_dataset(data: Any) -> bool:
    if isinstance(data, Tensor | np.ndarray | str | Mapping):
        return False
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def empty_loader_error(loader: Loader) -> SettingError:
    """Return the error for a loader that gives no batch."""
    if loader.drop_last:
        return SettingError("the loader gives no batch: lower its batch_size, or set drop_last=False")
    return SettingError("the loader gives no batch: give the site some records, or leave it out")


def batch_count(loader: Loader) -> int | None:
    """Return how many batches an epoch has, or None for a stream of unknown length."""
    try:
        return len(loader)
    except TypeError:
        return None


def record_count(loader: Loader) -> int | None:
    """Return how many records an epoch has, or None for a stream of unknown length."""
    records = loader.sampler if isinstance(loader.sampler, Sized) else loader.dataset
    return len(records) if isinstance(records, Sized) else None


def record_hashes(loader: Loader) -> Array:
    """Return a hash of each item of the loader's data set that can be read. A stream has none."""
    dataset: Any = loader.dataset
    hashes = []
    with seeded_generators(0, _CPU):
        for row in range(0 if isinstance(dataset, IterableDataset) else len(dataset)):
            seed_generators(0, _CPU)  # so that random augmentation gives the same wherever the record stands
            with suppress(Exception):
                hashes.append(short_hash(b"".join(map(_content, leaves(dataset[row])))))
    return np.array(hashes, np.uint64)


def _content(leaf: Any) -> bytes:
    """Return the bytes of a tensor, an image, a number or a text."""
    if isinstance(leaf, Tensor):
        return as_array(None, leaf).tobytes()
    array = np.asarray(leaf)
    return repr(leaf).encode() if array.dtype.hasobject else array.tobytes()


def round_batches(loader: Loader, epochs: int, steps: int | None, round: int) -> Iterator[Any]:
    """Yield a round's batches: those of so many epochs, or else so many."""
    if steps is None:
        for _ in range(epochs):
            yield from _epoch(loader)
        return
    loader = _advanced(loader, steps * (round - 1))
    while steps:
        for batch in islice(_epoch(loader), steps):
            steps -= 1
            yield batch


def _epoch(loader: Loader) -> Iterator[Any]:
    is_empty = True
    for batch in loader:
        is_empty = False
        yield batch
    if is_empty:
        raise empty_loader_error(loader)


def _advanced(loader: Loader, steps: int) -> Loader:
    """Return a loader that starts so many steps on. One that does not shuffle would repeat its first ones."""
    in_order = type(loader) is DataLoader and type(loader.sampler) is SequentialSampler
    if not in_order or loader.batch_size is None or loader.batch_sampler is None:
        return loader
    batches = list(loader.batch_sampler)
    first = steps % len(batches)
    return DataLoader(
        loader.dataset,
        batch_sampler=batches[first:] + batches[:first],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
    )
