"""What training minimises: a network together with its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


class Objective(nn.Module, ABC):
    """A network with its loss. Calling it on a batch returns the loss as one number."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """Return the loss on a batch."""

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of each row's own loss, where a batch is a pair of inputs and targets.

        It lets DP-SGD clip a perceptron much faster. Raises a NotImplementedError if there is no such sum.
        """
        raise NotImplementedError


def add_proximal_gradient(pairs: Iterable[tuple[Tensor, Tensor]], weight: float) -> None:
    """Add FedProx's pull to the gradient of each parameter, towards the start that it is paired with."""
    if not weight:
        return
    for parameter, start in pairs:
        pull = weight * (parameter - start).detach()
        parameter.grad = pull if parameter.grad is None else pull + parameter.grad
