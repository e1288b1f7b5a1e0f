"""The user's optimiser and schedule, which are made anew in each round and brought to where they were."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from simeon.arrays.tensors import to_torch
from simeon.errors import SettingError
from simeon.privacy.dp.objective import add_proximal_gradient

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
MakeScheduler = Callable[[Optimizer, int], LRScheduler]

_TENSOR = "optimizer tensor"  # the first part of a name in `context.state`
_NUMBER = "optimizer number"
_OPTIMIZER_EXAMPLE = "optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)"
_SCHEDULE_EXAMPLE = "schedule=lambda optimizer, steps: CosineAnnealingLR(optimizer, steps)"


def check_makers(optimizer: object, schedule: object) -> None:
    """Raise a SettingError unless these are functions that make an optimiser and, if given, a scheduler."""
    if not callable(optimizer):
        raise SettingError(f"each site makes its own optimiser, so give a function: {_OPTIMIZER_EXAMPLE}")
    if schedule is None:
        return
    try:
        inspect.signature(schedule).bind(None, None)  # type: ignore[arg-type]
    except TypeError:
        raise SettingError(
            "the schedule is a function of the optimiser and of the number of steps in the whole run, "
            f"and it advances after every batch: {_SCHEDULE_EXAMPLE}"
        ) from None


def check_optimizer(optimizer: object, module: nn.Module) -> None:
    """Raise a SettingError unless this is an optimiser of that module's parameters."""
    if not isinstance(optimizer, Optimizer):
        raise SettingError(f"the function returned {optimizer!r:.80}, not an optimiser: {_OPTIMIZER_EXAMPLE}")
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not held <= set(module.parameters()):
        raise SettingError(
            "the optimiser holds another module's parameters, so nothing would be trained. "
            f"Use the ones that the function is given: {_OPTIMIZER_EXAMPLE}"
        )


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimiser computes the loss again within a step, as LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


class Stepper:
    """Takes one round's steps: it adds FedProx's pull, steps the optimiser, and advances the schedule."""

    def __init__(
        self, optimizer: Optimizer, scheduler: LRScheduler | None, shared: list[Tensor], proximal: float
    ) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._proximal = proximal
        self._starts = [(parameter, parameter.detach().clone()) for parameter in shared] if proximal else []
        self._needs_closure = needs_closure(optimizer)

    def on_gradients(self) -> None:
        """Step on the gradients that the parameters hold."""
        add_proximal_gradient(self._starts, self._proximal)
        self._optimizer.step()
        self._advance_schedule()

    def on_batch(self, loss_of: Callable[[Any], Tensor], batch: Any) -> None:
        """Step on the gradients of a batch's loss."""
        if self._needs_closure:
            self._optimizer.step(lambda: self._closure(loss_of, batch))
            self._advance_schedule()
        else:
            self._optimizer.zero_grad()
            loss_of(batch).backward()
            self.on_gradients()

    def _closure(self, loss_of: Callable[[Any], Tensor], batch: Any) -> float:
        """A line search compares losses, so here the pull has to be a part of the loss."""
        self._optimizer.zero_grad()
        loss = loss_of(batch)
        for parameter, start in self._starts:
            loss = loss + self._proximal / 2 * (parameter - start).square().sum()
        loss.backward()
        return loss.item()

    def _advance_schedule(self) -> None:
        if self._scheduler is not None:
            self._scheduler.step()


def save_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Put the optimiser's state into `context.state`. Raises a SettingError if it is not of tensors."""
    for index, values in optimizer.state_dict()["state"].items():
        for key, value in values.items():
            if isinstance(value, Tensor):
                state[f"{_TENSOR}/{index}/{key}"] = value.to_dense()
            elif isinstance(value, int | float):
                state[f"{_NUMBER}/{index}/{key}"] = value
            elif value is not None:
                raise SettingError(
                    f"{type(optimizer).__name__} keeps {key!r}, which is no tensor: set keep_optimizer=False"
                )


def load_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Give the optimiser what `save_state` kept, if anything. Its settings stay as they are."""
    by_parameter: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in state.items():
        if name.startswith((f"{_TENSOR}/", f"{_NUMBER}/")):
            kind, index, key = name.split("/", 2)
            if kind == _TENSOR:
                by_parameter[int(index)][key] = to_torch(value)
            else:
                by_parameter[int(index)][key] = value.item() if hasattr(value, "item") else value
    if by_parameter:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": by_parameter})


@dataclass(frozen=True)
class _Position:
    """A scheduler's state, and its optimiser's settings, after so many steps."""

    step: int
    scheduler: dict[str, Any]
    groups: list[dict[str, Any]]


class Schedule:
    """A learning-rate schedule over a whole run.

    Its place follows from the round's number alone, so a site that missed rounds is where it would have been.
    """

    def __init__(self, make: MakeScheduler) -> None:
        self._make = make
        self._positions: dict[int, _Position] = {}  # by the run's length; they only save time

    def scheduler(self, optimizer: Optimizer, step: int, total_steps: int) -> LRScheduler:
        """Return a scheduler for a new optimiser, as it is after so many steps of the run."""
        scheduler = self._make(optimizer, total_steps)
        if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step"):
            raise SettingError(
                f"the schedule must return a scheduler that follows from the step alone: {_SCHEDULE_EXAMPLE}"
            )
        position = self._positions.get(total_steps)
        steps_done = 0
        if position is not None and position.step <= step:
            steps_done = position.step
            scheduler.load_state_dict(copy.deepcopy(position.scheduler))
            for group, settings in zip(optimizer.param_groups, position.groups, strict=True):
                group.update(copy.deepcopy(settings))
        if steps_done < step:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                for _ in range(step - steps_done):
                    scheduler.step()
            groups = [_settings(group) for group in optimizer.param_groups]
            self._positions[total_steps] = copy.deepcopy(_Position(step, scheduler.state_dict(), groups))
        return scheduler


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
