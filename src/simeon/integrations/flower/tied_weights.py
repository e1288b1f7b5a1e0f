"""Infer which of the tensors that nodes leave out are tied to ones that they return.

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


def find_tied_weights(base: Mapping[Any, Array], unsent: Mapping[Any, Array]) -> dict[Any, Any]:
    """Map each unsent tensor that seems tied to a sent one to that one's name.

    `base` is the model that the nodes started from, and `unsent` is the part of it that they left out.
    """
    sent_by_shape = defaultdict(list)
    for name, array in base.items():
        if name not in unsent:
            sent_by_shape[array.shape].append(name)
    positions = {name: position for position, name in enumerate(base)}
    ties = {}
    for name, array in unsent.items():
        matches = [sent for sent in sent_by_shape[array.shape] if _values_suggest_tie(array, base[sent])]
        # Sent tensors are not tied to each other, so several equal ones are clones of one layer.
        if len(matches) == 1 and not _is_earlier_clone(name, matches[0], positions):
            ties[name] = matches[0]
    return _ties_in_shared_modules(ties, base, unsent) | ties


def _values_suggest_tie(array: Array, other: Array) -> bool:
    """Return whether the two are equal and not constant. Zero biases start equal without being tied."""
    return is_twin(np.atleast_2d(array), np.atleast_2d(other)) and bool((array != array.flat[0]).any())


def _is_earlier_clone(name: Any, sent_name: Any, positions: Mapping[Any, int]) -> bool:
    """Return whether this is a frozen layer below the trained one, in a stack whose layers start alike.

    Were they one layer, it would have been sent under its first name.
    """
    same_stack = re.sub(r"\d+", "", str(name)) == re.sub(r"\d+", "", str(sent_name))
    return same_stack and positions[name] < positions[sent_name]


def _ties_in_shared_modules(
    ties: Mapping[Any, Any], base: Mapping[Any, Array], unsent: Mapping[Any, Array]
) -> dict[Any, Any]:
    """Return the ties of tensors whose values cannot tell, but which lie in a module that is tied."""
    sent_names = [name for name in base if name not in unsent and isinstance(name, str)]

    def may_be_tied(name: str, sent_name: str) -> bool:
        return name in unsent and sent_name in sent_names and is_copy(base[name], base[sent_name])

    module_pairs = {_module_prefixes(str(name), str(sent_name)) for name, sent_name in ties.items()}
    module_ties: dict[str, str] = {}
    for module, sent_module in sorted(module_pairs):
        candidates = {}
        for sent_name in sent_names:
            if sent_name.startswith(sent_module):
                candidates[module + sent_name.removeprefix(sent_module)] = sent_name
        if all(may_be_tied(name, sent_name) for name, sent_name in candidates.items()):
            module_ties |= candidates
        # A language model's head also keeps its decoder's bias under a name of its own.
        parent = re.sub(r"[^.]*\.$", "", module)
        if parent and may_be_tied(module + "bias", parent + "bias"):
            module_ties[module + "bias"] = parent + "bias"
    return module_ties


def _module_prefixes(name: str, other: str) -> tuple[str, str]:
    """Drop the end that two dotted names share: `a.weight` and `b.c.weight` give `a.` and `b.c.`."""
    left = name.split(".")
    right = other.split(".")
    while len(left) > 1 and len(right) > 1 and left[-1] == right[-1]:
        left.pop()
        right.pop()
    return ".".join(left) + ".", ".".join(right) + "."
