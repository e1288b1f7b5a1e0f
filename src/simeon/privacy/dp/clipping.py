"""The sum of a batch's gradients, each clipped on its own.

The weights come from the coordinator, which can choose them so that rounding errors decide a gradient.
One record must still move the sum by the clip norm at most, so:

- a gradient is computed once, and the values that are summed are the ones that were measured;
- records go through the network in groups of one fixed size, as kernels round differently for other sizes;
- a gradient that is not finite, or that cannot be computed, counts as zero and disturbs no other.
"""

import logging
import math
import warnings

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

_GRADIENT_VALUES = 1 << 21  # held at once, where each record's gradient is formed
_MOST_ROWS = 4096  # in a group
_TILE = 16  # rows that a matrix kernel takes together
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
        self._trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.parameters = list(self._trained.values())
        for module in network.modules():
            if getattr(module, "inplace", False):  # it would overwrite the values that give the gradients
                vars(module)["inplace"] = False
        self._ghost = _is_perceptron(network)
        self._vectorised = True
        self._batch_size = batch_size

    def _by_norms(self, inputs: Tensor) -> bool:
        """A linear layer that is given more than one vector a record meets that record several times."""
        return self._ghost and (inputs.ndim == 2 or type(next(self._network.children())) is nn.Flatten)

    def _group_size(self, by_norms: bool) -> int:
        """Nineteen batches in twenty fit in one group, if memory allows."""
        rows = _TILE * math.ceil((self._batch_size + 1.65 * math.sqrt(self._batch_size)) / _TILE)
        if by_norms:
            return min(rows, _MOST_ROWS)
        if not self._vectorised:
            return 1
        most = max(1, _GRADIENT_VALUES // sum(p.numel() for p in self.parameters))
        return min(rows, most, _MOST_ROWS)

    def rehearse(self, inputs: Tensor, labels: Tensor) -> None:
        """Find out how this network's gradients can be computed. It raises whatever the network raises.

        Give it made-up records, so that neither the choice nor an error depends on real ones.
        """
        self._one_gradient(inputs[0], labels[0])
        if self._by_norms(inputs):
            return
        try:
            self._all_gradients(inputs[:2], labels[:2])
        except Exception:  # vmap cannot follow recurrent layers, or a branch on a tensor's value
            self._vectorised = False

    def add(self, inputs: Tensor, labels: Tensor, totals: list[Tensor]) -> None:
        """Add the records' clipped gradients to `totals`, which has a tensor for each of `parameters`."""
        by_norms = self._by_norms(inputs)
        rows = self._group_size(by_norms)
        add_group = self._add_by_norms if by_norms else self._add_one_by_one
        for start in range(0, len(labels), rows):
            group = slice(start, start + rows)
            real = torch.arange(rows, device=inputs.device) < len(labels[group])
            add_group(_padded(inputs[group], rows), _padded(labels[group], rows), real, totals)

    def _factors(self, norms: Tensor) -> Tensor:
        return self._clip / (norms * _MARGIN).clamp(min=self._clip)

    def _add_by_norms(self, inputs: Tensor, labels: Tensor, real: Tensor, totals: list[Tensor]) -> None:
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
                activations.append(before.detach().double())
                outputs.append(values)
        loss = cross_entropy(values, labels, reduction="sum")
        backprops = [backprop.double() for backprop in torch.autograd.grad(loss, outputs)]

        squares = torch.zeros(len(real), dtype=torch.float64, device=real.device)
        for layer, activation, backprop in zip(layers, activations, backprops, strict=True):
            trained = {name for name, p in layer.named_parameters() if p.requires_grad}
            reach = _squared_lengths(activation) * ("weight" in trained) + ("bias" in trained)
            squares += _squared_lengths(backprop) * reach
        counted = real & squares.isfinite()
        factors = self._factors(squares[counted].sqrt())

        remaining = iter(totals)
        for layer, activation, backprop in zip(layers, activations, backprops, strict=True):
            clipped = backprop[counted] * factors[:, None]
            for name, parameter in layer.named_parameters():
                if parameter.requires_grad:
                    gradient = clipped.T @ activation[counted] if name == "weight" else clipped.sum(0)
                    next(remaining).add_(gradient)

    def _add_one_by_one(self, inputs: Tensor, labels: Tensor, real: Tensor, totals: list[Tensor]) -> None:
        """Each record is a batch of its own, so no layer can mix it with another."""
        try:
            gradients = self._all_gradients(inputs, labels)
        except Exception as error:  # an error that reached the coordinator would tell of some record
            _log.warning("a record counts for nothing in this step, as the network raised %r", error)
            real = real & torch.tensor(list(map(self._works, inputs, labels)), device=real.device)
            if not real.any():
                return
            stand_ins = torch.where(real, torch.arange(len(real), device=real.device), real.int().argmax())
            gradients = self._all_gradients(inputs[stand_ins], labels[stand_ins])
        precision = torch.promote_types(gradients[0].dtype, torch.float32)
        gradients = [gradient.reshape(len(real), -1).to(precision) for gradient in gradients]
        norms = torch.stack([_lengths(gradient) for gradient in gradients]).norm(dim=0)
        counted = real & norms.isfinite()
        factors = torch.where(counted, self._factors(norms), 0).to(precision)
        if not norms.isfinite().all():
            gradients = [torch.where(counted[:, None], gradient, 0) for gradient in gradients]
        for gradient, total in zip(gradients, totals, strict=True):
            total += (factors @ gradient).view_as(total)

    def _loss(self, parameters: dict[str, Tensor], record: Tensor, label: Tensor) -> Tensor:
        # Copies, since a buffer that kept anything of this record would pass it on to later ones.
        buffers = {name: buffer.clone() for name, buffer in self._network.named_buffers()}
        output = functional_call(self._network, (parameters, buffers), record[None])
        return cross_entropy(output, label[None], reduction="sum")

    def _all_gradients(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        """For each parameter, its gradients with a row for each record."""
        if not self._vectorised:
            return [gradient[None] for gradient in self._one_gradient(inputs[0], labels[0])]
        parameters = {name: parameter.detach() for name, parameter in self._trained.items()}
        per_record = vmap(grad(self._loss), in_dims=(None, 0, 0), randomness="different")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return list(per_record(parameters, inputs, labels).values())

    def _one_gradient(self, record: Tensor, label: Tensor) -> list[Tensor]:
        # Copies of all, since an embedding with `max_norm` rewrites the rows that a record uses.
        copies = {name: parameter.clone() for name, parameter in self._network.named_parameters()}
        loss = self._loss(copies, record, label)
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return [gradient.to_dense() for gradient in gradients]

    def _works(self, record: Tensor, label: Tensor) -> bool:
        try:
            self._one_gradient(record, label)
        except Exception:
            return False
        return True


def _padded(values: Tensor, rows: int) -> Tensor:
    return torch.cat([values, values.new_zeros(rows - len(values), *values.shape[1:])])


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
