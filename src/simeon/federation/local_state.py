"""What a site keeps to itself between rounds: local tensors, the task's own state, and momentum."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from simeon.arrays.entries import is_trainable
from simeon.arrays.tensors import as_array, is_float, is_integer
from simeon.errors import ModelError, TaskError
from simeon.federation.model_spec import ModelSpec
from simeon.storage import nest, unnest
from simeon.transport.messages import Store
from simeon.transport.payloads import json_to_array, stored_json
from simeon.types import Array, NamedArrays

_LOCAL = "local"
_STATE = "task"
_MOMENTUM = "momentum"
_PURPOSE = "momentum for"  # it covers all three
_log = logging.getLogger(__name__)


class LocalState:
    """A view of those parts of a site's store.

    They were made from the site's data, so they must not reach a run that hides or noises less. If they
    were made for another `purpose`, the site starts afresh.
    """

    def __init__(self, store: Store, spec: ModelSpec, purpose: str, exposed: bool) -> None:
        self._store = store
        self._spec = spec
        self._purpose = purpose
        stored = stored_json(store, _PURPOSE)
        # A simulation names no purpose, and nor did a real site of version 0.1.0.
        self._usable = stored == purpose or (stored is None and (exposed or not purpose))

    def tensors(self) -> dict[str, Array]:
        """Return the site's local tensors: as it last trained them, or else as they began."""
        stored = unnest(_LOCAL, self._store) if self._usable and self._spec.local else {}
        return {name: stored.get(name, first) for name, first in self._spec.local.items()}

    def task_state(self) -> dict[str, Array]:
        """Return a copy of what the task last left in `context.state`."""
        stored = unnest(_STATE, self._store) if self._usable else {}
        return {name: array.copy() for name, array in stored.items()}

    def keep(self, trained: NamedArrays, task_state: Mapping[str, Any], update: Array) -> None:
        """Store the round's local tensors and task state. Raises a TaskError if that is not of arrays."""
        state = {name: _state_array(name, value) for name, value in task_state.items()}
        local = {name: trained[name].copy() for name in self._spec.local}
        old_state = [key for key in self._store if key.startswith(f"{_STATE}/")]
        if not (state or local or old_state):
            return
        # A lone number may be infinite on purpose, as the best loss so far is at first.
        floats = [array for array in state.values() if array.ndim and is_float(array.dtype)]
        floats += [local[name] for name, first in self._spec.local.items() if is_trainable(first)]
        if not all(
            map(is_trainable, [update, *floats])
        ):  # or one crafted model would silence the site for good
            _log.warning("nothing is kept of this round, as some of it is not finite or is far too large")
            return
        self._claim()
        for key in old_state:
            self._store.pop(key, None)
        self._store.update(nest(_STATE, state) | nest(_LOCAL, local))

    def with_momentum(self, update: Array, weight: float) -> Array:
        """Return the running average of the site's updates, with this one in it."""
        self._claim()
        past = self._store.get(_MOMENTUM, update)
        if past.shape == update.shape:
            update = update + weight * (past - update)
        if np.isfinite(update).all():
            self._store[_MOMENTUM] = update.copy()
        return update

    def _claim(self) -> None:
        """Drop what was kept for another purpose, and mark the store with this one."""
        if not self._usable:
            for key in list(self._store):
                if key == _MOMENTUM or key.startswith((f"{_LOCAL}/", f"{_STATE}/")):
                    del self._store[key]
            self._usable = True
        if self._purpose:
            self._store[_PURPOSE] = json_to_array(self._purpose)


def _state_array(name: object, value: Any) -> Array:
    problem = (
        f"context.state holds arrays and numbers under names of text, and {name!r:.80} is neither. "
        "Give each tensor of a dict, such as an optimiser's state, a name of its own"
    )
    try:
        array = np.array(as_array(name, value))
    except ModelError:
        raise TaskError(problem) from None
    if not isinstance(name, str) or not (is_float(array.dtype) or is_integer(array.dtype)):
        raise TaskError(problem)
    return array
