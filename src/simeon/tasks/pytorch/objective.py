"""How a batch goes through the user's module and loss."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from simeon.errors import SettingError, TaskError
from simeon.privacy.dp.objective import Objective

Loss = Callable[[Any, Any], Tensor]
Forward = Callable[[Any, Any], Any]

_LABELS = "labels"  # the key of the targets in a dict, as Hugging Face names it
_HOOK = "give forward=lambda module, batch: (outputs, targets)"


class _MeanOverTargets(TorchFunctionMode):
    """Makes the mean of `cross_entropy` and `nll_loss` divide by the number of targets that are not ignored.

    torch divides by their total class weight. For a single record that cancels its weight, and it gives
    NaN if all its targets are ignored, which under vmap would spoil the gradient of the loss's other terms.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func is not cross_entropy and func is not nll_loss:
            return func(*args, **options)
        scores, targets = args  # torch hands on all other arguments by name
        is_mean = options["reduction"] == "mean"
        uses_old_options = options["size_average"] is not None or options["reduce"] is not None
        if not is_mean or uses_old_options or targets.is_floating_point():  # probabilities keep their weights
            return func(*args, **options)
        unreduced: dict[str, Any] = options | {"reduction": "none"}
        losses = func(scores, targets, **unreduced)
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        return total / (targets != options["ignore_index"]).sum().clamp(min=1)


class UserObjective(Objective):
    """The user's module, with their loss and their hook, if they gave any.

    `by_record` is whether each batch will be one record, as under DP-SGD.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Loss | None,
        hook: Forward | None,
        device: torch.device,
        by_record: bool = False,
    ) -> None:
        super().__init__(network)
        self.loss: Loss | None = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
        self.hook = hook
        self._loss_mode: Callable[[], Any] = _MeanOverTargets if by_record else nullcontext

    def forward(self, batch: Any) -> Tensor:
        """Return the loss on a batch."""
        with self._loss_mode():
            return self.run(batch)[0]

    def run(self, batch: Any) -> tuple[Tensor, Any, Any]:
        """Return the loss, the outputs and the targets. Raises a TaskError if there is no loss to be had."""
        returned = self._apply_network(batch) if self.hook is None else self.hook(self.network, batch)
        if isinstance(returned, Tensor) and returned.ndim == 0:
            return returned, None, None
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise TaskError("forward must return (outputs, targets), or else the loss as one number")
        outputs, targets = returned
        predictions = getattr(outputs, "logits", outputs)
        loss = _loss_within(outputs) if self.loss is None else self.loss(predictions, targets)
        if not isinstance(loss, Tensor):
            raise TaskError(f"the loss must be a tensor, not {loss!r:.80}: do not call item() on it")
        return loss.mean() if loss.ndim else loss, predictions, targets

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the losses that the rows have as batches of one, so that none can mix."""
        if self.loss is None or self.hook is not None:
            raise NotImplementedError
        with self._loss_mode():
            losses: Tensor = torch.vmap(self.loss, randomness="different")(outputs[:, None], targets[:, None])
        return losses.reshape(len(outputs), -1).mean(1).sum()

    def _apply_network(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            arguments = dict(batch)
            if self.loss is None:
                return self.network(**arguments), arguments.get(_LABELS)
            if _LABELS not in arguments:
                raise TaskError(f"a batch that is a dict needs its targets under {_LABELS!r}, or {_HOOK}")
            targets = arguments.pop(_LABELS)
            return self.network(**arguments), targets
        if isinstance(batch, list | tuple) and len(batch) >= 2:
            *inputs, targets = batch
            return self.network(*inputs), targets
        raise TaskError(f"a batch must be (inputs, targets) or a dict. For any other, {_HOOK}")


def _loss_within(outputs: Any) -> Any:
    """Return the loss that a module computed itself."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    if loss is None or (loss is outputs and getattr(loss, "ndim", None) != 0):
        raise TaskError(
            "the module returned no loss of its own: give TorchTask a loss, or put a Hugging Face "
            f"model's targets in the batch under {_LABELS!r}"
        )
    return loss


def check_loss(loss: object) -> None:
    """Raise a SettingError for the usual mistakes in giving a loss."""
    if isinstance(loss, type):
        raise SettingError(f"loss is a class: call it, as in loss={loss.__name__}()")
    if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        raise SettingError(
            "the loss has parameters, which would not be trained: make it a part of the module, "
            "and return its value from forward=lambda module, batch: ..."
        )
