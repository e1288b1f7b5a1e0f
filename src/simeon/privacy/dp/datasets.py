"""The records that DP-SGD samples from: rows of tensors, or the items of a PyTorch data set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from simeon.errors import SettingError
from simeon.privacy.dp.batches import leaves, map_leaves, shapes_of, to_device
from simeon.privacy.dp.records import RECORD_ERRORS, log_skipped_record

_SHAPE_PROBES = 8  # the first records of a data set, which must agree on their shapes


class Records(ABC):
    """A site's training records, by row.

    Attributes:
        blank: A batch of one record of zeros, if all records are tensors of the same shapes and so can be
            stacked. Those shapes are no secret, as a table's columns are not. Otherwise None.
    """

    blank: Any = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: Sequence[int]) -> Any:
        """Return these records as one batch, on the network's device. Raises what the data raises."""

    @abstractmethod
    def stack(self, rows: Sequence[int]) -> list[Tensor]:
        """Return a tensor for each in `blank`, with a row for each of these records that can be read."""


class TensorRecords(Records):
    """Records that are the rows of some tensors. A batch is a tuple with a part of each."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self.blank = tuple(tensor.new_zeros(1, *tensor.shape[1:]) for tensor in tensors)

    def __len__(self) -> int:
        return len(self._tensors[0])

    def batch(self, rows: Sequence[int]) -> tuple[Tensor, ...]:
        """Return copies of those rows."""
        index = torch.as_tensor(rows, dtype=torch.long)
        return tuple(tensor[index] for tensor in self._tensors)

    def stack(self, rows: Sequence[int]) -> list[Tensor]:
        """Return copies of those rows, none of which can fail."""
        return list(self.batch(rows))


class DatasetRecords(Records):
    """The items of a data set. Each is collated alone, so that no other record decides its padding."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        """Take a loader's data set and collate function. Raises a SettingError if these do not fit."""
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._device = device
        if loader.collate_fn is default_collate and loader.batch_size != 1:  # it needs equal shapes too
            self.blank = self._make_blank()

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, rows: Sequence[int]) -> Any:
        """Return those items, as the collate function joins them."""
        return to_device(self._collate([self._dataset[row] for row in rows]), self._device)

    def stack(self, rows: Sequence[int]) -> list[Tensor]:
        """Return the records that have the blank's shapes."""
        expected = shapes_of(self.blank)
        records = [[tensor[:0] for tensor in leaves(self.blank)]]
        for row in rows:
            try:
                record = self.batch([row])
                if shapes_of(record) != expected:
                    raise ValueError(f"it holds {shapes_of(record)}, and the others {expected}")
                records.append(leaves(record))
            except RECORD_ERRORS as error:
                log_skipped_record(error)
        return [torch.cat(column) for column in zip(*records, strict=True)]

    def _make_blank(self) -> Any:
        """No one record may decide the shapes, since they decide how all the others are computed."""
        by_shapes = {}
        for row in range(min(len(self), _SHAPE_PROBES)):
            with suppress(*RECORD_ERRORS):
                record = self.batch([row])
                by_shapes[shapes_of(record)] = record
        if len(by_shapes) > 1:
            first, second = list(by_shapes)[:2]
            raise SettingError(
                f"one record holds {first} and another {second}: give the DataLoader a collate_fn that pads"
            )
        for record in by_shapes.values():
            if all(isinstance(leaf, Tensor) for leaf in leaves(record)):
                return map_leaves(torch.zeros_like, record)
        return None
