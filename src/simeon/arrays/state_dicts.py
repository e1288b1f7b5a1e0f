"""Find the model in a PyTorch checkpoint, among what a training loop saves beside it."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from simeon.arrays.tensors import is_torch
from simeon.arrays.torch_internals import EXTRA_STATE, PACKED_PARAMS
from simeon.errors import ModelError

KeyPath = tuple[Hashable, ...]
"""The keys that lead from a checkpoint to a part of it."""

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")  # where training loops keep the weights
_MAX_NESTING = 8
_TRAINING_STATE = re.compile(
    r"(^|_)(opt|optim[a-z]*|adamw?|sgd|momentum|ema|swa|sched[a-z]*|scaler|rng|callbacks|loops)\d*(_|$)"
    r"|(^|_)(history|metrics|hyper_parameters|hparams|config)$"
)
_SCORES = re.compile(r"(^|_)(loss|losses|acc|accs|accuracy|accuracies|scores?)$")


def find_state_dict(checkpoint: Mapping[Any, Any]) -> tuple[KeyPath, Mapping[Any, Any]]:
    """Return where a checkpoint's state dict is, and that dict.

    Raises ModelError if several dicts could be it, or if the tensors are in a list.
    """
    path, level = _follow_usual_keys(checkpoint)
    candidates = _candidate_paths(level)
    if len(candidates) > 1:
        first = _describe(path + candidates[0])
        second = _describe(path + candidates[1])
        raise ModelError(
            f"it holds tensors {first} and {second}, and either could be the model: "
            "save all the trained weights in one dict, under 'state_dict'"
        )
    for key in candidates[0]:
        path += (key,)
        level = level[key]
        if not isinstance(level, Mapping):
            raise ModelError(f"it holds its tensors in a list, {_describe(path)}, not in a state dict")
    return path, level


def weights_outside(checkpoint: Mapping[Any, Any], state_dict_path: KeyPath) -> dict[str, Any]:
    """Return by name the tensors outside the state dict that could be trained, such as a second network's."""
    weights = {}
    for path, key, tensor in _walk_tensors(checkpoint, skip_training_state=True):
        if path != state_dict_path and _could_be_weights(tensor):
            weights[_join((*path, key))] = tensor
    return weights


def _follow_usual_keys(checkpoint: Mapping[Any, Any]) -> tuple[KeyPath, Mapping[Any, Any]]:
    """Go down through keys such as "state_dict" as far as possible, and return the path and the dict."""
    path: KeyPath = ()
    level = checkpoint
    for _ in range(_MAX_NESTING):
        keys = [key for key in _STATE_DICT_KEYS if _is_dict_with_tensors(level.get(key))]
        if not keys:
            break
        path += (keys[0],)
        level = level[keys[0]]
    return path, level


def _is_dict_with_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(_container_paths(value, is_torch, skip_training_state=False))


def _candidate_paths(level: Mapping[Any, Any]) -> list[KeyPath]:
    """Return the containers that could be the state dict, by the strictest test that finds any."""
    for skip_training_state in (True, False):
        paths = _container_paths(level, _could_be_weights, skip_training_state)
        if paths:
            return paths
    inner_paths = [path for path in _container_paths(level, is_torch, skip_training_state=True) if path]
    return inner_paths or [()]


def _could_be_weights(tensor: Any) -> bool:
    """Return whether a tensor is several floats, unlike a loss, a step count or a generator's bytes."""
    return bool(tensor.is_floating_point() and tensor.numel() > 1)


def _is_training_state(key: Hashable, value: Any) -> bool:
    """Return whether an entry is an optimiser's state, a running average of the model, scores or such."""
    name = str(key).lower()
    if isinstance(value, Mapping):
        return "param_groups" in value or bool(_TRAINING_STATE.search(name))
    if "." in name:  # a module's own entry
        return False
    return bool(_TRAINING_STATE.search(name) or _SCORES.search(name))


def _container_paths(
    level: Mapping[Any, Any], is_wanted: Callable[[Any], bool], skip_training_state: bool
) -> list[KeyPath]:
    """Return the paths of the dicts and lists that directly hold a wanted tensor, the shallowest first."""
    paths = [path for path, _, tensor in _walk_tensors(level, skip_training_state) if is_wanted(tensor)]
    return list(dict.fromkeys(paths))


def _walk_tensors(
    level: Mapping[Any, Any], skip_training_state: bool
) -> Iterator[tuple[KeyPath, Hashable, Any]]:
    """Yield, for each tensor at any depth, the path of its container, its key there, and the tensor."""
    pending: deque[tuple[KeyPath, Any]] = deque([((), level)])
    visited = {id(level)}  # containers may share parts, or hold themselves
    while pending:
        path, container = pending.popleft()
        items = container.items() if isinstance(container, Mapping) else enumerate(container)
        for key, value in items:
            is_new_container = _is_container(key, value) and id(value) not in visited
            if not is_new_container and not is_torch(value):
                continue
            if skip_training_state and _is_training_state(key, value):
                continue
            if is_new_container:
                visited.add(id(value))
                if len(path) < _MAX_NESTING:
                    pending.append(((*path, key), value))
            else:
                yield path, key, value


def _is_container(key: Hashable, value: Any) -> bool:
    """Return whether this is a dict or a list, and not one of those that a module puts in its state dict."""
    return isinstance(value, Mapping | list | tuple) and not str(key).endswith((EXTRA_STATE, PACKED_PARAMS))


def _join(path: KeyPath) -> str:
    return "/".join(map(str, path))


def _describe(path: KeyPath) -> str:
    return f"under {_join(path)!r:.80}" if path else "at its top"
