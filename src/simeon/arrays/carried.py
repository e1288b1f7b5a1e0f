"""Find the entries that a round carries over unchanged, and the clients that altered one.

With a base model, the carried entries have the base's values. Without one, they have those of most replies.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from simeon.arrays.entries import HALF_MIN, cast, first_values, is_copy, is_mask, max_magnitude
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import dtype_of, is_boxed, is_float, label
from simeon.errors import ModelError
from simeon.types import Array, ClientId

Entries = Mapping[Hashable, Array]
"""A model's entries by name."""


@dataclass
class Alterations:
    """The clients whose copy of a carried entry is not the model's, each with the reason to give."""

    of_tensors: dict[ClientId, str] = field(default_factory=dict)
    """Those that altered a tensor, such as a mask."""
    of_objects: dict[ClientId, str] = field(default_factory=dict)
    """Those that altered an entry that is no array, such as a module's extra state."""


def majority(copies: Sequence[Array]) -> Array | None:
    """Return the value that more than half of the copies hold, or None. This is Boyer and Moore's vote."""
    candidate = copies[0]
    lead = 0
    for copy in copies:
        if lead == 0:
            candidate = copy
        lead += 1 if is_copy(copy, candidate) else -1
    if lead == 0:
        return None
    if lead > len(copies) / 2:  # no need to count
        return candidate
    votes = sum(is_copy(copy, candidate) for copy in copies)
    return candidate if votes > len(copies) / 2 else None


def half_mask_suspects(layout: Layout, models: Sequence[Sequence[Array]]) -> list[int]:
    """Return the indices of the float16 tensors that begin as a mask does, in some of these arranged models.

    No kernel will flag such masks, since their values are within the limit.
    """
    if np.dtype(np.float16) not in set(layout.dtypes):
        return []
    half_indices = [i for i in range(layout.floats) if layout.dtypes[i] == np.float16]
    suspects = set()
    for model in models[: len(models) // 2 + 1]:  # any majority includes one of these
        values = first_values([model[i] for i in half_indices])
        for index, value in zip(half_indices, values, strict=True):
            if value in (0, HALF_MIN):
                suspects.add(index)
    return sorted(suspects)


def shared_masks(layout: Layout, replies: Sequence[Sequence[Array]], suspects: Sequence[int]) -> Entries:
    """Return those of the suspected float tensors that are one and the same mask in most replies."""
    masks = {}
    for index in suspects:
        common_value = majority([cast(reply[index], layout.dtypes[index]) for reply in replies])
        if common_value is not None and is_mask(common_value):
            masks[index] = common_value
    if masks and _is_divergence(layout, replies, masks):
        return {}
    return {layout.names[index]: mask for index, mask in masks.items()}


def _is_divergence(layout: Layout, replies: Sequence[Sequence[Array]], masks: Mapping[int, Array]) -> bool:
    """Return whether these are no masks, but the weights of replies whose training diverged in the same way.

    Such replies have nothing else that they trained: any other floats are frozen, and so all alike.
    """
    other_floats = [i for i in range(layout.floats) if i not in masks and 0 not in layout.shapes[i]]
    if not other_floats:
        return True
    nan_masks = [i for i, mask in masks.items() if np.isnan(max_magnitude(mask))]
    nan_replies = []
    for reply in replies:
        if all(is_copy(reply[i], masks[i]) for i in nan_masks):
            nan_replies.append(reply)
    if len(nan_replies) == len(replies):
        return False
    return all(is_copy(reply[i], nan_replies[0][i]) for reply in nan_replies for i in other_floats)


def shared_entries(layout: Layout, replies: Sequence[Entries]) -> Entries:
    """Return the value that most replies give to each carried entry, apart from masks.

    Raises ModelError if an entry has no such value.
    """
    values = {}
    for name, carried in layout.carried.items():
        if is_float(dtype_of(carried)):
            continue
        common_value = majority([reply[name] for reply in replies])
        if common_value is None:
            raise ModelError(
                f"{layout.why_carried(name)}, so it cannot be averaged, and most replies differ in it"
            )
        values[name] = common_value
    return values


def alterations(layout: Layout, replies: Mapping[ClientId, Entries]) -> Alterations:
    """Return the clients that altered a carried entry.

    Raises ModelError if most of them altered one, since it is then being trained.
    """
    result = Alterations()
    for name, carried in layout.carried.items():
        clients = [client for client, reply in replies.items() if not is_copy(reply[name], carried)]
        if len(clients) > len(replies) / 2:
            raise ModelError(
                f"the base model is unusable: {layout.why_carried(name)}, so it cannot be averaged,"
                " and most replies changed it"
            )
        reasons = result.of_objects if is_boxed(carried) else result.of_tensors
        for client in clients:
            reasons.setdefault(client, f"it changed {label(name)}, which is not trained")
    return result
