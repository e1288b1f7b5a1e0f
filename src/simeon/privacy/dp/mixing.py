"""Refuse a network or a loss that mixes the records of a batch.

DP-SGD gives each record a batch of its own, so its privacy does not rest on these checks. They keep a
site from spending its budget on something other than what its user meant to train.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from simeon.arrays.torch_internals import is_batch_norm
from simeon.errors import SettingError
from simeon.privacy.dp.batches import shapes_of
from simeon.privacy.dp.datasets import Records
from simeon.privacy.dp.gradients import RecordGradients
from simeon.privacy.dp.objective import Objective

_MOST_TRIED = 64  # records, from the first on, in search of some that have a gradient
_MOST_KEPT = 8  # gradients in memory
_BATCH = 3  # records whose gradients are compared, alone and together
_TOLERANCE = 0.02  # of a batch's gradient, relative to the records' own
_HALF_PRECISION_TOLERANCE = 0.2
_REPEAT_TOLERANCE = 1e-3  # between two computations of one gradient, which a GPU rounds differently


def check_layers(network: nn.Module, remedy: str) -> None:
    """Raise a SettingError that ends in the remedy if a layer, in its present mode, uses batch statistics."""
    names = [name for name, layer in network.named_modules() if _uses_batch_statistics(layer)]
    if names:
        raise SettingError(
            "BatchNorm and running statistics mix records, so DP-SGD cannot bound one "
            f"record's effect (layers {', '.join(names)}). The nearest sound choice is GroupNorm: {remedy}"
        )


def _uses_batch_statistics(layer: nn.Module) -> bool:
    if getattr(layer, "track_running_stats", False):
        return layer.training
    return is_batch_norm(layer)


def check_objective(objective: Objective, records: Records) -> None:
    """Raise a SettingError unless a batch's gradient is the sum or a mean of its records' own gradients.

    It runs real records, so the weights must be the site's own first ones and never the coordinator's,
    which could turn a refusal into the answer to a question. It may leave the objective in either mode.
    """
    gradients = RecordGradients(objective, records)
    alone = _sample_gradients(gradients, records)
    rows = list(alone)
    if len(rows) == 1:
        return
    try:
        if not _is_repeatable(gradients, alone):
            gradients = RecordGradients(objective.eval(), records)  # to be rid of dropout
            alone = {row: _flattened(gradients.of_record(row)) for row in rows}
            if not _is_repeatable(gradients, alone):
                return  # it is random in either mode, so nothing can be compared
        together = _flattened(gradients.of_batch(rows))
    except Exception:  # as of records that the collate function cannot join, and DP-SGD never has to
        return
    in_half_precision = any(parameter.element_size() <= 2 for parameter in objective.parameters())
    tolerance = _HALF_PRECISION_TOLERANCE if in_half_precision else _TOLERANCE
    if not _is_sum_or_mean(together, torch.stack(list(alone.values())), tolerance):
        raise SettingError(
            "a layer or the loss mixes records: the gradient of a batch is not a mean of its records' own, "
            "so DP-SGD cannot bound one record's effect. Compute the loss for each record and then average, "
            'or choose a level that protects whole sites, such as "local"'
        )


def _sample_gradients(gradients: RecordGradients, records: Records) -> dict[int, Tensor]:
    """Return by row the gradients of a few records of the same shapes, between which no padding comes."""
    by_shapes: dict[str, dict[int, Tensor]] = defaultdict(dict)
    errors: list[Exception] = []
    tried = min(len(records), _MOST_TRIED)
    for row in range(tried):
        try:
            gradient = _flattened(gradients.of_record(row))
            shapes = shapes_of(records.batch([row]))
        except Exception as error:
            errors.append(error.with_traceback(None) if errors else error)
            continue
        if gradient.any() and gradient.isfinite().all():
            by_shapes[shapes][row] = gradient
            if len(by_shapes[shapes]) == _BATCH or sum(map(len, by_shapes.values())) == _MOST_KEPT:
                break
    if by_shapes:
        return max(by_shapes.values(), key=len)
    if errors:
        raise SettingError(
            f"DP-SGD takes each record as a batch of its own, and on one that raised {errors[0]!r}"
        ) from errors[0]
    raise SettingError(
        f"the loss has no gradient on any of the first {tried} records alone. If it compares records, as a "
        "Cox or contrastive loss does, DP-SGD cannot bound one record's effect. Choose a loss for each "
        'record, such as a discrete-time hazard, or a level that protects whole sites, such as "local"'
    )


def _flattened(gradient: list[Tensor]) -> Tensor:
    return torch.cat([part.ravel().float().cpu() for part in gradient])


def _is_repeatable(gradients: RecordGradients, alone: dict[int, Tensor]) -> bool:
    """Return whether the records give the same gradients again, and the network drew nothing at random."""
    generator_state = torch.get_rng_state()
    for row, first in alone.items():
        second = _flattened(gradients.of_record(row))
        if (first - second).norm() > _REPEAT_TOLERANCE * first.norm():
            return False
    # A layer that is dropped only now and then may have been kept each time.
    return torch.equal(generator_state, torch.get_rng_state())


def _is_sum_or_mean(together: Tensor, alone: Tensor, tolerance: float) -> bool:
    """Return whether a batch's gradient is the sum, or a weighted mean, of the rows of `alone`.

    The weights are free, since a mean over tokens weighs each record by its length.
    """
    rows = alone.double()
    target = together.double()
    lengths = rows.norm(dim=1)
    allowed = tolerance * lengths.mean()
    if (target - rows.sum(0)).norm() <= allowed * len(rows):
        return True
    if target.norm() > lengths.max() + allowed:
        return False
    offset = target - rows[0]
    directions = rows[1:] - rows[0]
    weights = torch.linalg.pinv(directions @ directions.T, hermitian=True) @ (directions @ offset)
    return bool((offset - weights @ directions).norm() <= allowed)
