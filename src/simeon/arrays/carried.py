"""Find the entries that a round carries over unchanged, and the clients that altered one."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from simeon.arrays.entries import HALF_MIN, cast, first_values, is_copy, is_mask, peak
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import dtype_of, is_boxed, is_float, label
from simeon.errors import ModelError
from simeon.types import Array, ClientId

Entries = Mapping[Hashable, Array]


@dataclass
class Alterations:
    """The clients whose copy of a carried entry is not the model's, each with the reason to give."""

    of_tensors: dict[ClientId, str] = field(default_factory=dict)
    of_objects: dict[ClientId, str] = field(default_factory=dict)


def majority(copies: Sequence[Array]) -> Array | None:
    """The value that more than half of the copies hold, if there is one (Boyer and Moore's vote)."""
    leader = copies[0]
    lead = 0
    for copy in copies:
        if not lead:
            leader = copy
        lead += 1 if is_copy(copy, leader) else -1
    if lead > len(copies) / 2:
        return leader
    holders = sum(is_copy(copy, leader) for copy in copies) if lead else 0
    return leader if holders > len(copies) / 2 else None


def half_mask_suspects(layout: Layout, models: Sequence[Sequence[Array]]) -> list[int]:
    """The float16 tensors that begin as a mask does. No kernel will flag these, since they are in range."""
    if np.dtype(np.float16) not in set(layout.dtypes):
        return []
    halves = [i for i in range(layout.floats) if layout.dtypes[i] == np.float16]
    suspects: set[int] = set()
    for model in models[: len(models) // 2 + 1]:  # any majority includes one of these
        firsts = first_values([model[i] for i in halves])
        suspects.update(i for i, first in zip(halves, firsts, strict=True) if first in (0, HALF_MIN))
    return sorted(suspects)


def shared_masks(layout: Layout, replies: Sequence[Sequence[Array]], suspects: Sequence[int]) -> Entries:
    """Without a base: those of the suspected float tensors that are one and the same mask in most replies."""
    masks = {}
    for i in suspects:
        shared = majority([cast(reply[i], layout.dtypes[i]) for reply in replies])
        if shared is not None and is_mask(shared):
            masks[i] = shared
    if masks and _diverged(layout, replies, masks):
        return {}
    return {layout.names[i]: mask for i, mask in masks.items()}


def _diverged(layout: Layout, replies: Sequence[Sequence[Array]], masks: Mapping[int, Array]) -> bool:
    """Whether these are no masks, but the weights of replies whose training diverged in the same way.

    Such replies have nothing else that they trained: any other floats are frozen, and so all alike.
    """
    others = [i for i in range(layout.floats) if i not in masks and 0 not in layout.shapes[i]]
    if not others:
        return True
    spoilt = [i for i, mask in masks.items() if np.isnan(peak(mask))]
    holders = [reply for reply in replies if all(is_copy(reply[i], masks[i]) for i in spoilt)]
    if len(holders) == len(replies):
        return False
    return all(is_copy(reply[i], holders[0][i]) for reply in holders for i in others)


def shared_entries(layout: Layout, replies: Sequence[Entries]) -> Entries:
    """Without a base: the value that most replies give to each entry that is not floats or integers."""
    values = {}
    for name, own in layout.carried.items():
        if not is_float(dtype_of(own)):
            shared = majority([reply[name] for reply in replies])
            if shared is None:
                raise ModelError(
                    f"{layout.why_carried(name)}, so it cannot be averaged, and most replies differ in it"
                )
            values[name] = shared
    return values


def alterations(layout: Layout, replies: Mapping[ClientId, Entries]) -> Alterations:
    """Who altered a carried entry. If most did, it is being trained, and the round is refused."""
    found = Alterations()
    for name, value in layout.carried.items():
        clients = [client for client, reply in replies.items() if not is_copy(reply[name], value)]
        if len(clients) > len(replies) / 2:
            raise ModelError(
                f"the base model is unusable: {layout.why_carried(name)}, so it cannot be averaged,"
                " and most replies changed it"
            )
        reasons = found.of_objects if is_boxed(value) else found.of_tensors
        for client in clients:
            reasons.setdefault(client, f"it changed {label(name)}, which is not trained")
    return found
