"""The sum of a batch's gradients, each clipped on its own.

The weights come from the coordinator, which can choose them so that rounding errors decide a gradient.
One record must still move the sum by the clip norm at most, so:

- a gradient is computed once, and the values that are summed are the ones that were measured;
- records go through the network in groups of one fixed size, as kernels round differently for other sizes;
- a gradient that is not finite, or that cannot be computed, counts as zero and disturbs no other.
"""

import logging
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from simeon.privacy.dp.gradients import RecordGradients

_GRADIENT_VALUES = 1 << 21  # held at once, where each record's gradient is formed
_MOST_ROWS = 4096  # in a group
_MARGIN = 1 + 1e-5  # on a norm, for the rounding of the sum
_ROW_BY_ROW = nn.Linear, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.Dropout
_log = logging.getLogger(__name__)


class Clipper:
    """Clips each record's gradient of a classifier's loss to the L2 norm `clip`, and sums them.

    `batch_size` is about how many records `add` will be given. It only saves time.
    """

    def __init__(self, network: nn.Module, clip: float, batch_size: float = 32) -> None:
        self._network = network
        self._clip = clip
        self._batch_size = batch_size
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        for module in network.modules():
            if getattr(module, "inplace", False):  # it would overwrite the values that give the gradients
                vars(module)["inplace"] = False
        self._ghost = _is_perceptron(network)
        self._gradients = RecordGradients(network)

    def rehearse(self, inputs: Tensor, labels: Tensor) -> None:
        """Find out how this network's gradients can be computed. It raises whatever the network raises.

        Give it two made-up records, so that neither the choice nor an error depends on real ones.
        """
        if self._by_norms(inputs):
            cross_entropy(self._network(inputs), labels)
        else:
            self._gradients.rehearse(inputs, labels)

    def add(
        self, inputs: Tensor, labels: Tensor, totals: list[Tensor], random: np.random.Generator | None = None
    ) -> None:
        """Add the records' clipped gradients to `totals`, which has a tensor for each of `parameters`.

        With `random`, each group's records take rows at random, and otherwise the first ones.
        """
        by_norms = self._by_norms(inputs)
        rows = self._group_size(by_norms)
        add_group = self._add_by_norms if by_norms else self._add_one_by_one
        for start in range(0, len(labels), rows):
            group = slice(start, start + rows)
            order = torch.arange(rows) if random is None else torch.from_numpy(random.permutation(rows))
            used = order[: len(labels[group])].to(inputs.device)
            add_group(_padded(inputs[group], used, rows), _padded(labels[group], used, rows), used, totals)

    def _by_norms(self, inputs: Tensor) -> bool:
        """A linear layer that is given more than one vector a record meets that record several times."""
        return self._ghost and (inputs.ndim == 2 or type(next(self._network.children())) is nn.Flatten)

    def _group_size(self, by_norms: bool) -> int:
        """Enough for most batches, in whole vector registers; or as many as memory allows."""
        deviation = math.sqrt(self._batch_size)
        if by_norms:  # spare rows cost little here
            return min(32 * math.ceil((self._batch_size + 4 * deviation) / 32), _MOST_ROWS)
        if not self._gradients.vectorised:
            return 1
        most = max(1, _GRADIENT_VALUES // sum(parameter.numel() for parameter in self.parameters))
        return min(16 * math.ceil((self._batch_size + 1.65 * deviation) / 16), most, _MOST_ROWS)

    def _factors(self, norms: Tensor) -> Tensor:
        return self._clip / (norms * _MARGIN).clamp(min=self._clip)

    def _add_by_norms(self, inputs: Tensor, labels: Tensor, used: Tensor, totals: list[Tensor]) -> None:
        """Ghost clipping: a linear layer's gradient for one record is its backprop times its activation."""
        layers = []
        activations = []
        outputs = []
        values = inputs
        for layer in self._network.children():
            before = values
            values = layer(before)
            if any(p.requires_grad for p in layer.parameters()):
                layers.append(layer)
                activations.append(before.detach()[used].double())
                outputs.append(values)
        loss = cross_entropy(values, labels, reduction="sum")
        backprops = [backprop[used].double() for backprop in torch.autograd.grad(loss, outputs)]

        squares = torch.zeros(len(used), dtype=torch.float64, device=used.device)
        for layer, activation, backprop in zip(layers, activations, backprops, strict=True):
            trained = {name for name, p in layer.named_parameters() if p.requires_grad}
            reach = _squared_lengths(activation) * ("weight" in trained) + ("bias" in trained)
            squares += _squared_lengths(backprop) * reach
        counted = slice(None) if squares.isfinite().all() else squares.isfinite()
        factors = self._factors(squares[counted].sqrt())

        remaining = iter(totals)
        for layer, activation, backprop in zip(layers, activations, backprops, strict=True):
            clipped = backprop[counted] * factors[:, None]
            for name, parameter in layer.named_parameters():
                if parameter.requires_grad:
                    gradient = clipped.T @ activation[counted] if name == "weight" else clipped.sum(0)
                    next(remaining).add_(gradient)

    def _add_one_by_one(self, inputs: Tensor, labels: Tensor, used: Tensor, totals: list[Tensor]) -> None:
        """Form each record's gradient. No error may leave here, as it would tell of some record."""
        if self._try_rows(inputs, labels, used, totals) or len(inputs) == 1:
            return
        for row in used:  # each in a group of its own copies, so that its kernels and its row stay the same
            copies = row.expand(len(inputs))
            self._try_rows(inputs[copies], labels[copies], row[None], totals)

    def _try_rows(self, inputs: Tensor, labels: Tensor, used: Tensor, totals: list[Tensor]) -> bool:
        try:
            gradients = self._gradients.of(inputs, labels)
        except Exception as error:
            _log.warning("a record counts for nothing in this step, as the network raised %r", error)
            return False
        precision = torch.promote_types(gradients[0].dtype, torch.float32)
        gradients = [gradient.reshape(len(inputs), -1).to(precision) for gradient in gradients]
        norms = torch.stack([_lengths(gradient) for gradient in gradients]).norm(dim=0)
        finite = norms.isfinite()
        factors = torch.zeros_like(norms)
        factors[used] = torch.where(finite, self._factors(norms), 0)[used]
        if not finite.all():
            gradients = [torch.where(finite[:, None], gradient, 0) for gradient in gradients]
        for gradient, total in zip(gradients, totals, strict=True):
            total += (factors.to(precision) @ gradient).view_as(total)
        return True


def _padded(values: Tensor, used: Tensor, rows: int) -> Tensor:
    """The values in the `used` rows, and zeros in the rest."""
    padded = values.new_zeros(rows, *values.shape[1:])
    padded[used.to(values.device)] = values
    return padded


def _squared_lengths(rows: Tensor) -> Tensor:
    """Never too small, even where the squares underflow."""
    squares: Tensor = torch.linalg.vector_norm(rows, dim=1).square()
    return squares + 1e-290


def _lengths(rows: Tensor) -> Tensor:
    """In float64, from short runs: a long sum in float32 loses small terms once it has a large one."""
    whole = rows.shape[1] - rows.shape[1] % 512
    runs = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, 512)), dim=2)
    lengths: Tensor = torch.linalg.vector_norm(torch.cat([runs, rows[:, whole:]], 1).double(), dim=1)
    return lengths


def _flattens_records(layer: nn.Module) -> bool:
    return type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)


def _is_perceptron(network: nn.Module) -> bool:
    """Ghost clipping is right only where each weight meets each record once."""
    if type(network) is not nn.Sequential or len(network) != len(list(network.children())):
        return False
    simple = all(type(layer) in _ROW_BY_ROW or _flattens_records(layer) for layer in network)
    names = [name for layer in network for name, _ in layer.named_parameters()]
    unshared = len(names) == len(list(network.parameters()))
    return simple and unshared and set(names) <= {"weight", "bias"}
