"""Batches of any structure: tuples, lists and mappings of tensors, to any depth."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Return a batch of the same tuples, lists and mappings, with the function applied to all else in it."""
    if _is_leaf(batch):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    items = [map_leaves(function, item) for item in batch]
    is_named_tuple = hasattr(batch, "_fields")
    return type(batch)(*items) if is_named_tuple else type(batch)(items)


def leaves(batch: Any) -> list[Any]:
    """Return all that a batch's tuples, lists and mappings hold, in order."""
    if _is_leaf(batch):
        return [batch]
    items = batch.values() if isinstance(batch, Mapping) else batch
    return [leaf for item in items for leaf in leaves(item)]


def _is_leaf(value: Any) -> bool:
    """A PackedSequence is a tuple, but its parts mean nothing apart and lie on different devices."""
    return isinstance(value, Tensor | PackedSequence) or not isinstance(value, list | tuple | Mapping)


def with_leaves(batch: Any, replacements: Iterable[Any]) -> Any:
    """Return a batch of the same structure that holds the replacements, in the order of `leaves`."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """Return the batch on that device. Whatever has a method `to` is trusted to move itself."""
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)


def shapes_of(batch: Any) -> str:
    """Return a description of a batch's structure, shapes and dtypes, and of none of its values."""

    def describe(leaf: Any) -> str:
        return f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__

    return repr(map_leaves(describe, batch))
