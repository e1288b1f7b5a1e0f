"""Refuse a network or a loss that mixes the records of a batch.

DP-SGD gives each record a batch of its own, so its privacy does not rest on these checks. They keep a
site from spending its budget on something other than what its user meant to train.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from simeon.arrays.torch_internals import is_batch_norm
from simeon.errors import SettingError
from simeon.privacy.dp.batches import leaves, shapes_of
from simeon.privacy.dp.datasets import Records
from simeon.privacy.dp.gradients import RecordGradients
from simeon.privacy.dp.objective import Objective
from simeon.privacy.dp.records import RECORD_ERRORS
from simeon.privacy.dp.snapshot import seed_generators, seeded_generators

_MOST_TRIED = 64  # records, from the first on, in search of some that have a gradient
_COMPARED = 3  # records: two make a batch, and the third takes the place of each in turn
_LARGEST_BATCH = 8  # of records that have no gradient alone
_WATCHED_LAYERS = 8  # the last ones to run, which any earlier mixing reaches
_ROUNDING = 1e-4  # a change that counts as none, relative to the size of the values
_CLEAR_CHANGE = 0.02  # a change that counts as evidence, likewise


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
    """Raise a SettingError on clear evidence that one record's part in the loss depends on other records.

    It runs real records, so the weights must be the site's own first ones and never the coordinator's,
    which could turn a refusal into the answer to a question.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would keep the hooks
        rows = _rows_with_gradients(RecordGradients(objective, records), records)
        if len(rows) < _COMPARED:
            return
        try:
            is_mixing = _mixes(_Probe(objective, records, cleanup), rows)
        except RECORD_ERRORS:  # as of records that the collate function cannot join, and DP-SGD never has to
            return
    if is_mixing:
        raise SettingError(
            "a layer or the loss mixes records: one record's gradient depends on the others in its batch, "
            "so DP-SGD cannot bound one record's effect. Compute the loss for each record and then average, "
            'or choose a level that protects whole sites, such as "local"'
        )


def _rows_with_gradients(gradients: RecordGradients, records: Records) -> list[int]:
    """Return a few records of the same shapes, between which no padding comes, that have a gradient alone.

    Raises a SettingError if no record can be run alone, or if records have a gradient only together.
    """
    by_shapes: dict[str, list[int]] = defaultdict(list)
    errors: list[BaseException] = []
    tried = range(min(len(records), _MOST_TRIED))
    for row in tried:
        try:
            has_gradient = _is_usable(gradients.of_record(row))
            shapes = shapes_of(records.batch([row]))
        except RECORD_ERRORS as error:
            errors.append(error.with_traceback(None) if errors else error)
            continue
        if has_gradient:
            by_shapes[shapes].append(row)
            if len(by_shapes[shapes]) == _COMPARED:
                break
    if by_shapes:
        return max(by_shapes.values(), key=len)
    if len(errors) == len(tried):
        raise SettingError(
            f"DP-SGD takes each record as a batch of its own, and on one that raised {errors[0]!r}"
        ) from errors[0]
    if _have_gradient_together(gradients, tried):
        raise SettingError(
            f"the loss has a gradient on a batch, but on none of the first {len(tried)} records alone. If it "
            "compares records, as a Cox or contrastive loss does, DP-SGD cannot bound one record's effect. "
            "Choose a loss for each record, such as a discrete-time hazard, or a level that protects whole "
            'sites, such as "local"'
        )
    return []


def _have_gradient_together(gradients: RecordGradients, rows: Sequence[int]) -> bool:
    for start in range(0, len(rows), _LARGEST_BATCH):
        with suppress(*RECORD_ERRORS):
            if _is_usable(gradients.of_batch(rows[start : start + _LARGEST_BATCH])):
                return True
    return False


def _is_usable(gradient: list[Tensor]) -> bool:
    return any(part.any() for part in gradient) and all(part.isfinite().all() for part in gradient)


class _Probe:
    """Runs batches with the same random draws, and reads or shifts the outputs of the last layers."""

    def __init__(self, objective: Objective, records: Records, cleanup: ExitStack) -> None:
        self._device = next(objective.parameters()).device
        self._inputs: dict[int, Tensor] = {}
        self._outputs: dict[int, Tensor] = {}  # by the number of the layer's call
        self._shifts: dict[int, Tensor] = {}
        self._calls = 0
        cleanup.enter_context(objective.register_forward_pre_hook(self._on_batch))
        for layer in objective.modules():
            if list(layer.parameters(recurse=False)):
                cleanup.enter_context(layer.register_forward_hook(self._on_output))
        self._gradients = RecordGradients(objective, records)

    def run(
        self, rows: list[int], shifts: dict[int, Tensor] | None = None
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Return the batch's tensors and the layers' outputs, to which any shifts are added."""
        self._outputs = {}
        self._shifts = shifts or {}
        self._calls = 0
        with seeded_generators(0, self._device):
            self._gradients.of_batch(rows)
        return self._inputs, self._outputs

    def output_gradients(self, rows: list[int], shifts: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the loss's gradient at each of the outputs, once they are shifted."""
        shifts = {call: shift.clone().requires_grad_() for call, shift in shifts.items()}
        self.run(rows, shifts)
        return {call: shift.grad for call, shift in shifts.items() if shift.grad is not None}

    def _on_batch(self, objective: nn.Module, arguments: tuple[Any, ...]) -> None:
        seed_generators(1, self._device)  # augmentation may have drawn more for one record than for another
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        self._inputs = {index: tensor.detach().float().clone() for index, tensor in enumerate(tensors)}

    def _on_output(self, layer: nn.Module, arguments: object, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.requires_grad or output.numel() == 1:
            return output
        self._calls += 1
        self._outputs[self._calls] = output.detach().float().clone()
        self._outputs.pop(self._calls - _WATCHED_LAYERS, None)
        shift = self._shifts.get(self._calls)
        return output if shift is None else output + shift.to(output.dtype)


@dataclass(frozen=True)
class _Dependence:
    """Masks of a tensor's values, by the records that they depend on in a batch of two."""

    first: Tensor
    second: Tensor
    both: Tensor

    @classmethod
    def of(cls, values: Tensor, without_first: Tensor, without_second: Tensor) -> "_Dependence":
        """Compare values with those after each record was replaced. Raises a ValueError for other shapes."""
        if not values.shape == without_first.shape == without_second.shape:
            raise ValueError("the shapes depend on the records")
        on_first = (values - without_first).abs() / _size(values)
        on_second = (values - without_second).abs() / _size(values)
        return cls(
            first=(on_first > _ROUNDING) & (on_second <= _ROUNDING),
            second=(on_second > _ROUNDING) & (on_first <= _ROUNDING),
            both=(on_first > _CLEAR_CHANGE) & (on_second > _CLEAR_CHANGE),
        )


def _dependences(*runs: dict[int, Tensor]) -> dict[int, _Dependence]:
    return {key: _Dependence.of(*(run[key] for run in runs)) for key in runs[0]}


def _are_close(run: dict[int, Tensor], repeat: dict[int, Tensor]) -> bool:
    return all((repeat[key] - values).norm() <= _ROUNDING * values.norm() for key, values in run.items())


def _size(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _mixes(probe: _Probe, rows: list[int]) -> bool:
    """Return whether the layers' outputs for a record, or the gradient at them, depend on another record."""
    mixed_batches = 0
    for turn in range(_COMPARED):
        first, second, spare = rows[turn:] + rows[:turn]
        batches = [first, second], [spare, second], [first, spare], [first, second]
        inputs, outputs = zip(*map(probe.run, batches), strict=True)
        if not _are_close(outputs[0], outputs[-1]):
            return False  # it draws from a generator of its own, so nothing can be compared
        if any(tensor.both.any() for tensor in _dependences(*inputs[:-1]).values()):
            continue  # the batch was sorted or augmented differently
        layers = _dependences(*outputs[:-1])
        if any(layer.both.any() for layer in layers.values()):
            mixed_batches += 1
        elif _gradient_follows_other_record(probe, [first, second], outputs[0], layers):
            return True
    # A network that sorts its batch only seems to mix, and not when the spare record is the middle one.
    return mixed_batches == _COMPARED


def _gradient_follows_other_record(
    probe: _Probe, rows: list[int], outputs: dict[int, Tensor], layers: dict[int, _Dependence]
) -> bool:
    """Return whether shifting the second record's outputs changes the gradient at the first one's.

    The batch itself stays the same, and so does any denominator that counts its labels or their weights.
    """
    shifts = {}
    for call, values in outputs.items():
        shifts[call] = torch.randn_like(values) * _size(values).clamp(min=1) * layers[call].second
    before = probe.output_gradients(rows, {call: torch.zeros_like(shift) for call, shift in shifts.items()})
    after = probe.output_gradients(rows, shifts)
    for call, gradient in before.items():
        first = layers[call].first
        if (after[call] - gradient)[first].norm() > _CLEAR_CHANGE * gradient[first].norm():
            return True
    return False
