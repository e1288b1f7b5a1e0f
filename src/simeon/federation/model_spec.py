"""Translate between a task's own form of model and the named arrays that the federation works on."""

from collections.abc import Hashable
from fnmatch import fnmatchcase

import numpy as np

from simeon.arrays.entries import is_copy, is_trainable
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import Tensors, as_array, is_boxed, is_float, label
from simeon.errors import ModelError, SettingError, unknown
from simeon.federation.task import Task
from simeon.types import Array, Model, NamedArrays

_LONE_NAME = "model"  # of a model that is one array


def _name(key: Hashable) -> str:
    return _LONE_NAME if key is None else str(key)


def _is_plain(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype.isnative


def named_arrays(model: Model) -> dict[str, Array]:
    """Return any form of model as NumPy arrays by name, which may share its memory.

    Raises a ModelError if an entry is no array.
    """
    if type(model) is dict and all(map(_is_plain, model.values())):  # the usual case, at a tenth of the cost
        return {_name(key): array for key, array in model.items()}
    tensors = Tensors.of(model)
    arrays = {}
    for key, array in zip(tensors.names, tensors.arrays, strict=True):
        if is_boxed(array):
            raise ModelError(f"{label(key)} is of type {type(array.item()).__name__}, not an array")
        arrays[_name(key)] = as_array(key, array)
    return arrays


class ModelSpec:
    """The tensors of one task: their names, shapes and dtypes, their first values, and which are local.

    Attributes:
        shared: The first values of the tensors that travel.
        local: The first values of those that each site keeps to itself.
        layout: The layout of the shared tensors.
    """

    def __init__(self, task: Task, seed: int, start: Model | None = None) -> None:
        """Ask the task for its first model, and lay any `start` weights over it.

        Raises a SettingError if that leaves nothing to federate, or if `start` does not fit.
        """
        self._task = task
        first = task.initial(seed)
        try:
            self._template = Tensors.of(first)
            self._first = {name: array.copy() for name, array in named_arrays(first).items()}
        except ModelError as error:
            raise SettingError(f"{type(task).__name__}.initial returned no model: {error}") from None
        if start is not None:
            self._first |= self._starting_weights(start)
        local_names = _matching(task, list(self._first))
        self.local = {name: array for name, array in self._first.items() if name in local_names}
        self.shared = {name: array for name, array in self._first.items() if name not in local_names}
        if not any(is_trainable(array) and array.size for array in self.shared.values()):
            raise SettingError("the first model has no finite floating-point tensor that is not local")
        self.layout = Layout.of(self.shared)

    def to_task(self, arrays: NamedArrays) -> Model:
        """Return a copy of all the tensors, shared and local, in the form that the task gave them."""
        return self._template.like({key: arrays[_name(key)].copy() for key in self._template.names})

    def to_user(self, arrays: NamedArrays) -> Model:
        """Return a model in the task's form or, if it lacks the local tensors, as a dict of the rest."""
        if arrays.keys() == self._first.keys():
            return self.to_task(arrays)
        whole = Tensors.of(self.to_task({**self.local, **arrays}))
        return {key: whole.source[key] for key in whole.names if _name(key) in arrays}

    def to_file(self, arrays: NamedArrays) -> dict[str, Array]:
        """Return what the task exports of a model. Local tensors that it lacks are left out."""
        exported = named_arrays(self._task.export(self.to_task({**self.local, **arrays})))
        return {name: array for name, array in exported.items() if name in arrays or name not in self.local}

    def from_task(self, model: Model) -> dict[str, Array]:
        """Return the tensors that a task trained, in the first model's dtypes.

        Raises a ModelError that says how they differ from the first model's. A local one may have any shape.
        """
        arrays = named_arrays(model)
        for name in sorted(self._first.keys() - arrays.keys()):
            raise ModelError(f"{label(name)} is missing")
        for name in sorted(arrays.keys() - self._first.keys()):
            raise ModelError(f"{label(name)} is not in the first model")
        return {
            name: _conformed(name, arrays[name], first, any_shape=name in self.local)
            for name, first in self._first.items()
        }

    def _starting_weights(self, start: Model) -> dict[str, Array]:
        """Return copies of the given weights. They may lack local tensors, and may have the frozen ones."""
        try:
            given = named_arrays(start)
            weights = {
                name: _conformed(name, given[name], first).copy()
                for name, first in self._first.items()
                if name in given
            }
        except ModelError as error:
            raise SettingError(f"the starting weights do not fit the task: {error}") from None
        for name in sorted(self._first.keys() - given.keys() - _matching(self._task, list(self._first))):
            raise SettingError(f"the starting weights lack {label(name)}")
        for name, array in weights.items():
            if is_trainable(self._first[name]) and not is_trainable(array):
                raise SettingError(f"in the starting weights, {label(name)} is not finite or is too large")
        others = sorted(given.keys() - weights.keys())
        exported = named_arrays(self._task.export(self.to_task(self._first | weights))) if others else {}
        for name in others:
            if name not in exported or not is_copy(given[name], exported[name]):
                raise SettingError(
                    f"the starting weights would change {label(name)}, which is not federated. "
                    "Frozen weights must be loaded by the task itself, so that every site has them"
                )
        return weights


def _matching(task: Task, names: list[str]) -> set[str]:
    """Return the names of the local tensors. A pattern that matches none is a mistake that would leak."""
    patterns = [task.local] if isinstance(task.local, str) else task.local
    matches = set()
    for pattern in patterns:
        matched = {name for name in names if fnmatchcase(name, pattern)}
        if not matched:
            raise SettingError(
                f"a pattern in local matches nothing: {unknown('tensor', pattern, names[:50])}"
            )
        matches |= matched
    return matches


def _conformed(name: str, array: Array, first: Array, any_shape: bool = False) -> Array:
    """Return the array in the dtype of `first`. NumPy widens floats readily, so that is no fault."""
    if array.shape != first.shape and not any_shape:
        raise ModelError(f"{label(name)} has shape {array.shape}, not {first.shape}")
    if array.dtype == first.dtype:
        return array
    same_kind = is_float(array.dtype) if is_float(first.dtype) else array.dtype.kind == first.dtype.kind
    if not same_kind:
        raise ModelError(f"{label(name)} holds {array.dtype} values, and the first model's are {first.dtype}")
    return array.astype(first.dtype)
