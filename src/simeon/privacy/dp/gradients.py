"""Each record's own gradient, for any network.

Each record is a batch of its own, so no layer can mix it with another. It also meets the network afresh,
so nothing that the network keeps of one record can reach the next.
"""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

_TORCHS_OWN = frozenset(vars(nn.Module()))  # attributes that every module has


class _Loss(nn.Module):
    """A classifier's loss on one record."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.doubled = False

    def forward(self, record: Tensor, label: Tensor, backward: bool = False) -> Tensor:
        batch = torch.stack([record, record]) if self.doubled else record[None]
        scores = self.network(batch)
        if scores.ndim < 2 or len(scores) != len(batch):
            raise ValueError(f"a batch of {len(batch)} gave scores of shape {tuple(scores.shape)}")
        loss = cross_entropy(scores[:1], label[None], reduction="sum")
        if backward:  # here, since a checkpointed layer runs again and must find the same parameters
            loss.backward()
        return loss


class RecordGradients:
    """Gradients of a classifier's loss, with respect to the parameters that need them."""

    def __init__(self, network: nn.Module) -> None:
        self._loss = _Loss(network)
        self._parameters = dict(self._loss.named_parameters())
        self._trained = [name for name, parameter in self._parameters.items() if parameter.requires_grad]
        self._buffers = dict(self._loss.named_buffers())
        self._attributes = [(module, dict(vars(module))) for module in network.modules()]
        self.vectorised = True
        """Whether it can take several records at once."""

    def rehearse(self, inputs: Tensor, labels: Tensor) -> None:
        """Find out from two made-up records how the network must be run, or raise what the network raises."""
        try:
            self._of_one(inputs[0], labels[0])
        except Exception:  # a network that calls squeeze() loses the dimension of a batch of one
            self._loss.doubled = True
            self._of_one(inputs[0], labels[0])
        try:
            self.of(inputs, labels)
        except Exception:  # vmap cannot follow recurrent layers, or a branch on a tensor's value
            self.vectorised = False

    def of(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        """For each parameter, its gradients with a row for each record. Unless `vectorised`, give one."""
        if not self.vectorised:
            return [gradient[None] for gradient in self._of_one(inputs[0], labels[0])]
        trained = {name: self._parameters[name].detach() for name in self._trained}
        per_record = vmap(grad(self._call), in_dims=(None, 0, 0), randomness="different")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return list(per_record(trained, inputs, labels).values())

    def _of_one(self, record: Tensor, label: Tensor) -> list[Tensor]:
        # Copies, since some layers write to their weights, as an embedding with `max_norm` does. vmap
        # refuses that.
        copies = {
            name: parameter.detach().clone().requires_grad_(parameter.requires_grad)
            for name, parameter in self._parameters.items()
        }
        self._call(copies, record, label, backward=True)
        trained = [copies[name] for name in self._trained]
        return [torch.zeros_like(own) if own.grad is None else own.grad.to_dense() for own in trained]

    def _call(
        self, parameters: dict[str, Tensor], record: Tensor, label: Tensor, backward: bool = False
    ) -> Tensor:
        for module, attributes in self._attributes:
            vars(module).clear()
            vars(module).update(attributes)
            vars(module).update({name: _copied(attributes[name]) for name in attributes.keys() - _TORCHS_OWN})
        buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        loss: Tensor = functional_call(self._loss, (parameters, buffers), (record, label, backward))
        return loss


def _copied(attribute: Any) -> Any:
    """What a forward pass could change in place."""
    if isinstance(attribute, Tensor):
        return attribute.clone()
    return copy.copy(attribute) if isinstance(attribute, list | dict | set | np.ndarray) else attribute
