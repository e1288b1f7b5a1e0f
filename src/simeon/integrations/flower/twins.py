"""Tell which of the tensors that nodes leave out are tied to ones that they return.

`named_parameters()` gives a tied tensor under one name only. If its other name kept the old values, loading
the model would undo the training. Flower's records do not show shared memory, so equal values must tell.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from simeon.arrays.checkpoints import is_twin
from simeon.arrays.entries import is_copy
from simeon.types import Array


def find_twins(base: Mapping[Any, Array], unsent: Mapping[Any, Array]) -> dict[Any, Any]:
    """For each of the base's unsent tensors that seems tied to a sent one, that one's name."""
    by_shape = defaultdict(list)
    for name, array in base.items():
        if name not in unsent:
            by_shape[array.shape].append(name)
    places = {name: place for place, name in enumerate(base)}
    twins = {}
    for name, array in unsent.items():
        equals = [sent for sent in by_shape[array.shape] if _is_telling_copy(array, base[sent])]
        # Sent tensors are not tied to each other, so several equal ones are clones of one layer.
        if len(equals) == 1 and not _is_earlier_clone(name, equals[0], places):
            twins[name] = equals[0]
    return _companions(twins, base, unsent) | twins


def _is_telling_copy(array: Array, other: Array) -> bool:
    """Tensors that hold one value throughout, such as zero biases, start equal without being tied."""
    return is_twin(np.atleast_2d(array), np.atleast_2d(other)) and bool((array != array.flat[0]).any())


def _is_earlier_clone(name: Any, sent: Any, places: Mapping[Any, int]) -> bool:
    """Whether this is a frozen layer below the trained one, in a stack whose layers all start alike.

    Were they one layer, it would have been sent under its first name.
    """
    same_stack = re.sub(r"\d+", "", str(name)) == re.sub(r"\d+", "", str(sent))
    return same_stack and places[name] < places[sent]


def _companions(
    twins: Mapping[Any, Any], base: Mapping[Any, Array], unsent: Mapping[Any, Array]
) -> dict[Any, Any]:
    """The tensors whose values cannot tell, but which lie in a module that is tied."""
    sent = [name for name in base if name not in unsent and isinstance(name, str)]

    def is_twin_of(name: str, other: str) -> bool:
        return name in unsent and other in sent and is_copy(base[name], base[other])

    found: dict[str, str] = {}
    for module, source in sorted({_modules(str(name), str(other)) for name, other in twins.items()}):
        pairs = {module + name.removeprefix(source): name for name in sent if name.startswith(source)}
        if all(is_twin_of(*pair) for pair in pairs.items()):
            found |= pairs
        # A language model's head also keeps its decoder's bias under a name of its own.
        parent = re.sub(r"[^.]*\.$", "", module)
        if parent and is_twin_of(module + "bias", parent + "bias"):
            found[module + "bias"] = parent + "bias"
    return found


def _modules(name: str, other: str) -> tuple[str, str]:
    """Two dotted names without the end that they share: `a.` and `b.c.` for `a.weight` and `b.c.weight`."""
    left = name.split(".")
    right = other.split(".")
    while len(left) > 1 and len(right) > 1 and left[-1] == right[-1]:
        left.pop()
        right.pop()
    return ".".join(left) + ".", ".".join(right) + "."
