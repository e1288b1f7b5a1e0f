"""Each record's own gradient, for any network and loss.

Each record is a batch of its own, so no layer or loss can mix it with another. It also meets the network
afresh, so nothing that the network keeps of one record can reach the next.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from simeon.privacy.dp.batches import with_leaves
from simeon.privacy.dp.datasets import Records
from simeon.privacy.dp.objective import Objective
from simeon.privacy.dp.records import RECORD_ERRORS
from simeon.privacy.dp.snapshot import Snapshot


class RecordGradients:
    """Gradients of an objective on single records. Every method leaves the objective as it found it.

    Attributes:
        parameters: The trainable parameters, in the order of every list of gradients.
    """

    def __init__(self, objective: Objective, records: Records) -> None:
        """Raises a SettingError if the objective could keep a record in a way that cannot be undone."""
        self._objective = objective
        self._records = records
        self._snapshot = Snapshot(objective)
        self._snapshot.check_complete()
        self._named: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad
        }
        self.parameters = list(self._named.values())

    def of_record(self, row: int) -> list[Tensor]:
        """Return one record's gradient. Raises what the data, the network or the loss raises."""
        try:
            return self.of_batch([row])
        except RECORD_ERRORS:  # a network that calls squeeze() loses the dimension of a batch of one
            return self.of_batch([row, row])

    def of_batch(self, rows: Sequence[int]) -> list[Tensor]:
        """Return the gradient of the loss on these records together."""
        values = [parameter.data for parameter in self.parameters]
        try:
            for parameter, value in zip(self.parameters, values, strict=True):
                # A copy, since some layers write to their weights, as an embedding with `max_norm` does.
                parameter.data = value.clone()
                parameter.grad = None
            self._objective(self._records.batch(rows)).backward()
            return [
                torch.zeros_like(value) if parameter.grad is None else parameter.grad.to_dense()
                for parameter, value in zip(self.parameters, values, strict=True)
            ]
        finally:
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter.data = value
            self._snapshot.restore()

    def of_stack(self, stack: list[Tensor], copies: int) -> list[Tensor]:
        """Return each parameter's gradients, with a row for each of the stacked records.

        Each record's batch has that many copies of it. This raises an error for what vmap cannot follow:
        recurrent layers, a branch on a tensor's value, or a write to the weights.
        """

        def loss(parameters: dict[str, Tensor], record: list[Tensor]) -> Tensor:
            tensors = [tensor[None] if copies == 1 else torch.stack([tensor] * copies) for tensor in record]
            batch = with_leaves(self._records.blank, tensors)
            value: Tensor = functional_call(self._objective, parameters, (batch,))
            return value

        detached = {name: parameter.detach() for name, parameter in self._named.items()}
        per_record = vmap(grad(loss), in_dims=(None, 0), randomness="different")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return list(per_record(detached, stack).values())
        finally:
            self._snapshot.restore()

    def of_layers(self, inputs: Tensor, targets: Tensor) -> list[tuple[nn.Module, Tensor, Tensor]]:
        """Return each trainable layer of a perceptron, with its input and the gradient at its output."""
        layers = []
        activations = []
        outputs = []
        values = inputs
        try:
            for layer in self._objective.network.children():
                activation = values
                values = layer(activation)
                if any(parameter.requires_grad for parameter in layer.parameters()):
                    layers.append(layer)
                    activations.append(activation.detach())
                    outputs.append(values)
            backprops = torch.autograd.grad(self._objective.summed_loss(values, targets), outputs)
        finally:
            self._snapshot.restore()
        return list(zip(layers, activations, backprops, strict=True))
