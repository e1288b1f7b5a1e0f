"""Find the model in a PyTorch checkpoint, among what a training loop saves beside it."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from simeon.arrays.tensors import is_torch
from simeon.errors import ModelError

Place = tuple[Hashable, ...]
"""The keys that lead from a checkpoint to a part of it."""

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # where training loops keep the weights
_MAX_NESTING = 8
_TRAINING_STATE = re.compile(
    r"(^|_)(opt|optim[a-z]*|adamw?|sgd|momentum|ema|swa|sched[a-z]*|scaler|rng|callbacks|loops)\d*(_|$)"
    r"|(^|_)(history|metrics|hyper_parameters|hparams|config)$"
)
_SCORES = re.compile(r"(^|_)(loss|losses|acc|accs|accuracy|accuracies|scores?)$")


def find_state_dict(saved: Mapping[Any, Any]) -> tuple[Place, Mapping[Any, Any]]:
    """Where a checkpoint's state dict is, and that dict. Raises ModelError if several could be it."""
    place: Place = ()
    level = saved
    for _ in range(_MAX_NESTING):
        wrappers = [key for key in _WRAPPERS if isinstance(level.get(key), Mapping) and _holders(level[key])]
        if not wrappers:
            break
        place += (wrappers[0],)
        level = level[wrappers[0]]
    candidates = (
        _holders(level, _could_be_weights, skip=_is_training_state)
        or _holders(level, _could_be_weights)
        or [inner for inner in _holders(level, skip=_is_training_state) if inner]
        or [()]
    )
    if len(candidates) > 1:
        first, second = (_described(place + inner) for inner in candidates[:2])
        raise ModelError(
            f"it holds tensors {first} and {second}, and either could be the model: "
            "save all the trained weights in one dict, under 'state_dict'"
        )
    for key in candidates[0]:
        place += (key,)
        level = level[key]
        if not isinstance(level, Mapping):
            raise ModelError(f"it holds its tensors in a list, {_described(place)}, not in a state dict")
    return place, level


def weights_outside(saved: Mapping[Any, Any], place: Place) -> dict[str, Any]:
    """By name, the tensors outside the state dict that could be trained ones, such as a second network's."""
    return {
        _name((*holder, key)): tensor
        for holder, key, tensor in _tensors(saved, _is_training_state)
        if holder != place and _could_be_weights(tensor)
    }


def _could_be_weights(tensor: Any) -> bool:
    """Unlike a loss, a step count or a random generator's bytes."""
    return bool(tensor.is_floating_point() and tensor.numel() > 1)


def _is_training_state(key: Hashable, value: Any) -> bool:
    """Whether an entry is an optimiser's state, a running average of the model, a list of scores or such."""
    name = str(key).lower()
    if isinstance(value, Mapping):
        return "param_groups" in value or bool(_TRAINING_STATE.search(name))
    return "." not in name and bool(_TRAINING_STATE.search(name) or _SCORES.search(name))


def _holders(
    level: Mapping[Any, Any],
    counts: Callable[[Any], bool] = is_torch,
    skip: Callable[[Hashable, Any], bool] = lambda *_: False,
) -> list[Place]:
    """The dicts and lists that directly hold a tensor that counts."""
    return list(dict.fromkeys(holder for holder, _, tensor in _tensors(level, skip) if counts(tensor)))


def _tensors(
    level: Mapping[Any, Any], skip: Callable[[Hashable, Any], bool]
) -> Iterator[tuple[Place, Hashable, Any]]:
    """Each tensor at any depth, after the place of its container and its key there."""
    waiting: list[tuple[Place, Any]] = [((), level)]
    seen = {id(level)}  # containers may share parts, or hold themselves
    for place, container in waiting:
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            if is_torch(value):
                if not skip(key, value):
                    yield place, key, value
            elif _opens(key, value) and id(value) not in seen and not skip(key, value):
                seen.add(id(value))
                if len(place) < _MAX_NESTING:
                    waiting.append(((*place, key), value))


def _opens(key: Hashable, value: Any) -> bool:
    """Whether this is a container, and not one of those that a module puts in its state dict."""
    if isinstance(value, Mapping | list | tuple):
        return not str(key).endswith(("_extra_state", "_packed_params"))
    return False


def _name(place: Place) -> str:
    return "/".join(map(str, place))


def _described(place: Place) -> str:
    return f"under {_name(place)!r:.80}" if place else "at its top"
