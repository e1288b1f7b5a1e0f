"""Undo what running a PyTorch module leaves behind, in the module and in the global random generators."""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simeon.arrays.torch_internals import copy_on_write, script_attributes, set_script_attribute, share_memory
from simeon.errors import SettingError
from simeon.types import Array

# Exact types, since a subclass may refuse to be refilled.
_UPDATED = frozenset((dict, OrderedDict, defaultdict, Counter, set))
_EXTENDED = frozenset((list, deque))
_CONTAINERS = OrderedDict, dict, set, list, deque
_UNSET = object()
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
        self._setters: list[Callable[[], object]] = []
        self._has_torchscript = False
        visited = {}  # it holds the objects, since a freed one's id may be used again
        waiting: list[Any] = [module]
        while waiting:
            item = waiting.pop()
            if id(item) not in visited:
                visited[id(item)] = item
                waiting.extend(self._save(item))

    def check_complete(self) -> None:
        """Raise a SettingError if something could keep a record where `restore` does not reach."""
        if self._has_torchscript:  # as in the constants of its graph, or in an object of C++
            raise SettingError(
                "DP-SGD cannot train with a TorchScript module, which may keep one record for the next out "
                "of Python's reach. Give the module as it was before torch.jit.script or torch.jit.trace"
            )

    def restore(self) -> None:
        """Put everything back as it was, in place."""
        for container, content in self._containers:
            if container or content:
                container.clear()
                refill = container.update if type(container) in _UPDATED else container.extend
                refill(content)
        for setter in self._setters:
            setter()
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
        if isinstance(item, torch.ScriptMethod):
            self._has_torchscript = True
        held = self._save_items(item) if isinstance(item, (*_CONTAINERS, tuple)) else []
        if isinstance(item, torch.jit.ScriptModule):
            held += self._save_script_attributes(item)
        if _is_plain_object(item):
            held += self._save_slots(item)
            if type(getattr(item, "__dict__", None)) is dict:
                held.append(vars(item))
        return held

    def _save_items(self, container: Any) -> list[Any]:
        if type(container) in _UPDATED or type(container) in _EXTENDED:
            self._containers.append((container, container.copy()))
        elif not isinstance(container, tuple):
            base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
            content = base.items(container) if isinstance(container, dict) else base.__iter__(container)
            self._setters.append(partial(_refill, base, container, list(content)))
        return list(container.values() if isinstance(container, dict) else container)

    def _save_script_attributes(self, module: torch.jit.ScriptModule) -> list[Any]:
        self._has_torchscript = True
        attributes = script_attributes(module)
        for name, value in attributes.items():
            self._setters.append(partial(set_script_attribute, module, name, value))
        return [*attributes.values(), *module.children()]

    def _save_slots(self, item: object) -> list[Any]:
        values = []
        for kind in type(item).__mro__:
            if "__slots__" not in vars(kind):
                continue
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    values.append(getattr(item, name, _UNSET))
                    self._setters.append(partial(_set_slot, slot, item, values[-1]))
        return values


def _refill(base: Any, container: Any, content: list[Any]) -> None:
    """Refill a subclass of a container by the methods of its base, since its own may refuse."""
    base.clear(container)
    if isinstance(container, dict):
        for key, value in content:
            base.__setitem__(container, key, value)
    elif base is set:
        base.update(container, content)
    else:
        base.extend(container, content)


def _set_slot(slot: MemberDescriptorType, item: object, value: object) -> None:
    slot.__set__(item, value)
    if value is _UNSET:
        slot.__delete__(item)


def _is_plain_object(item: object) -> bool:
    """Classes, functions, loggers, locks and the like belong to the whole process, and are left alone."""
    package = type(item).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package != "__main__":
        return isinstance(item, SimpleNamespace)
    return not isinstance(item, type)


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
