"""Undo what running a PyTorch module leaves behind, in the module and in the global random generators."""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simeon.arrays.torch_internals import copy_on_write, share_memory
from simeon.types import Array

# Exact types, since a subclass may refuse to be refilled.
_UPDATED = frozenset((dict, OrderedDict, defaultdict, Counter, set))
_EXTENDED = frozenset((list, deque))
_NUMPY_SEEDS = 1 << 32


class Snapshot:
    """All that a module or other object holds, but for the values of trainable parameters.

    That is its buffers, its frozen parameters and its attributes, down through containers and plain
    objects. Tensors are copied only if they are written to, so a large frozen part costs nothing.
    Globals and closures are out of its reach.
    """

    def __init__(self, module: object) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Array, Array]] = []
        self._tensors: dict[Tensor, Tensor] = {}
        self._trainable: list[Tensor] = []
        visited = set()
        waiting: list[Any] = [module]
        while waiting:
            item = waiting.pop()
            if id(item) not in visited:
                visited.add(id(item))
                waiting.extend(self._save(item))

    def restore(self) -> None:
        """Put everything back as it was, in place."""
        for container, content in self._containers:
            if container or content:
                container.clear()
                refill = container.update if type(container) in _UPDATED else container.extend
                refill(content)
        for array, values in self._arrays:
            array[...] = values
        for tensor, original in self._tensors.items():
            if tensor.requires_grad:  # it has been drawn into some record's graph
                tensor.detach_()
            tensor.data = copy_on_write(original)
        for parameter in self._trainable:
            parameter.requires_grad = True
            parameter.grad = None

    def has_changed(self, saved: Tensor, current: Tensor) -> bool:
        """Return whether `current` differs from what a buffer or frozen parameter held at the snapshot."""
        original = self._tensors[saved]
        if share_memory(original, current):
            return False
        if (original.shape, original.dtype) != (current.shape, current.dtype):
            return True
        return not torch.allclose(original.to_dense(), current.to_dense(), rtol=0, atol=0, equal_nan=True)

    def _save(self, item: Any) -> list[Any]:
        """Save one object's own content, and return the objects that it holds."""
        if isinstance(item, Tensor):
            if not item.requires_grad:
                self._tensors[item] = copy_on_write(item)
            elif item.is_leaf:
                self._trainable.append(item)
            return []
        if isinstance(item, np.ndarray):
            if item.flags.writeable:
                self._arrays.append((item, item.copy()))
            return []
        if type(item) in _UPDATED or type(item) in _EXTENDED:
            self._containers.append((item, item.copy()))
        if isinstance(item, dict):
            return list(item.values())
        if isinstance(item, list | tuple | deque):
            return list(item)
        return [vars(item)] if _is_plain_object(item) else []


def _is_plain_object(item: object) -> bool:
    """Classes, functions, loggers, locks and the like belong to the whole process, and are left alone."""
    package = type(item).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package != "__main__":
        return isinstance(item, SimpleNamespace)
    return type(getattr(item, "__dict__", None)) is dict


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the global generators that dropout, shuffling and augmentation draw from."""
    random.seed(seed)
    np.random.seed(seed % _NUMPY_SEEDS)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for a block, and then give them back to the caller as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        try:
            seed_generators(seed, device)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
