"""The loss and the user's metrics over a loader."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from simeon.errors import SettingError, TaskError
from simeon.privacy.dp.batches import leaves, to_device, with_leaves
from simeon.tasks.pytorch.data import Loader, empty_loader_error
from simeon.tasks.pytorch.objective import UserObjective

Metrics = Mapping[str, Callable[[Any, Any], Any]]

_CPU = torch.device("cpu")


def check_metrics(metrics: object, batch_metrics: object) -> None:
    """Raise a SettingError unless both are functions by name, and no name is used twice."""
    taken = {"loss", "examples"}
    for functions in (metrics, batch_metrics):
        if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
            raise SettingError('metrics are functions by name, as in {"auc": lambda outputs, targets: ...}')
        for name in sorted(taken & functions.keys()):
            raise SettingError(f"there is a metric {name!r} already: choose another name")
        taken |= functions.keys()


@torch.no_grad()
def evaluate(
    objective: UserObjective, loader: Loader, device: torch.device, metrics: Metrics, batch_metrics: Metrics
) -> dict[str, Any]:
    """Return the metrics, "loss" and "examples". Outputs are held in memory only if `metrics` needs them."""
    sums = dict.fromkeys([*batch_metrics, "loss"], 0.0)
    examples = 0
    results = []
    for batch in loader:
        loss, outputs, targets = objective.run(to_device(batch, device))
        if outputs is None and (metrics or batch_metrics):
            raise TaskError("metrics need forward to return (outputs, targets), and not only the loss")
        size = _batch_size(batch)
        examples += size
        sums["loss"] += size * float(loss)
        for name, metric in batch_metrics.items():
            sums[name] += size * float(metric(outputs, targets))
        if metrics:
            results.append(to_device((outputs, targets), _CPU))
    if not examples:
        raise empty_loader_error(loader)
    figures = {}
    if metrics:
        outputs, targets = _concatenated(results)
        figures = {name: metric(outputs, targets) for name, metric in metrics.items()}
    return figures | {name: total / examples for name, total in sums.items()} | {"examples": examples}


def _batch_size(batch: Any) -> int:
    """Return the length of the batch's first tensor, or 1 if it has none."""
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return len(leaf)
    return 1


def _concatenated(batches: list[Any]) -> Any:
    """Return the batches as one, with their tensors joined along the first axis."""
    try:
        joined = []
        for column in zip(*map(leaves, batches), strict=True):
            joined.append(None if column[0] is None else torch.cat(torch.atleast_1d(list(column))))
    except (RuntimeError, TypeError, ValueError) as error:
        raise TaskError(
            f"the batches' outputs or targets cannot be joined ({error!s:.120}). "
            "Give the functions as batch_metrics, which are applied to each batch and averaged"
        ) from error
    return with_leaves(batches[0], joined)
