"""The sum of a batch's gradients, each clipped on its own.

The weights come from the coordinator, which can choose them so that rounding errors decide a gradient.
One record must still move the sum by the clip norm at most, so:

- a gradient is computed once, and the values that are summed are the ones that were measured;
- records go through the network in groups of one fixed size, as kernels round differently for other sizes;
- the way of computing gradients is chosen on blank records, so that no real one changes it for the others;
- a gradient that is not finite, or that cannot be computed, counts as zero and disturbs no other.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from simeon.arrays.torch_internals import has_hooks
from simeon.privacy.dp.batches import leaves
from simeon.privacy.dp.datasets import Records
from simeon.privacy.dp.gradients import RecordGradients
from simeon.privacy.dp.objective import Objective
from simeon.privacy.dp.records import NORM_MARGIN, RECORD_ERRORS, log_skipped_record

_GRADIENT_VALUES = 1 << 21  # held at once, where each record's gradient is formed
_MOST_ROWS = 4096  # in a group
# A group has room for the expected batch and so many standard deviations, in whole vector registers.
_GHOST_DEVIATIONS = 4  # spare rows cost little there
_GHOST_ROW_MULTIPLE = 32
_VMAP_DEVIATIONS = 1.65
_VMAP_ROW_MULTIPLE = 16
_RUN_LENGTH = 512  # of the values whose squares are summed in float32
_LEAST_SQUARE = 1e-290  # added to a squared length, in case it underflowed
_ROW_BY_ROW = nn.Linear, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.Dropout


class Clipper:
    """Clips each record's gradient of an objective to the L2 norm `clip`, and sums them.

    `batch_size` is about how many records `add` will be given. It only saves time.

    Attributes:
        parameters: The trainable parameters.
        method: The fastest way that works: "ghost" clipping for a perceptron, "vmap" to form a group's
            gradients at once, or else each record "alone".
    """

    def __init__(self, objective: Objective, records: Records, clip: float, batch_size: float = 32) -> None:
        for module in objective.modules():
            if getattr(module, "inplace", False):  # it would overwrite the values that give the gradients
                vars(module)["inplace"] = False
        self._records = records
        self._clip = clip
        self._gradients = RecordGradients(objective, records)
        self._copies = 1
        self.parameters = self._gradients.parameters
        self.method = self._choose_method(objective.network)
        self._group_size = self._choose_group_size(batch_size)

    def add(
        self, rows: Sequence[int], totals: list[Tensor], random: np.random.Generator | None = None
    ) -> None:
        """Add those records' clipped gradients to `totals`, which has a tensor for each of `parameters`.

        With `random`, each group's records take places at random, and otherwise the first ones. No record's
        error leaves here, as it would tell of that record.
        """
        if self.method == "alone":
            for row in rows:
                self._add_alone(row, totals)
            return
        stack = self._records.stack(rows)
        size = self._group_size
        for start in range(0, len(stack[0]), size):
            group = [tensor[start : start + size] for tensor in stack]
            order = torch.arange(size) if random is None else torch.from_numpy(random.permutation(size))
            self._add_group(group, order[: len(group[0])].to(group[0].device), totals)

    def _choose_method(self, network: nn.Module) -> str:
        blank = self._records.blank
        if blank is None:
            return "alone"

        def two_blanks() -> list[Tensor]:
            return [torch.cat([tensor, tensor]) for tensor in leaves(blank)]

        if _suits_ghost_clipping(network, blank) and _works(lambda: self._gradients.of_layers(*two_blanks())):
            return "ghost"
        for copies in (1, 2):  # a network that calls squeeze() loses the dimension of a batch of one
            self._copies = copies
            if _works(lambda: self._gradients.of_stack(two_blanks(), self._copies)):
                return "vmap"
        return "alone"

    def _choose_group_size(self, batch_size: float) -> int:
        """Return enough for most batches, or as many as memory allows."""
        deviation = math.sqrt(batch_size)
        if self.method == "ghost":
            return min(_round_up(batch_size + _GHOST_DEVIATIONS * deviation, _GHOST_ROW_MULTIPLE), _MOST_ROWS)
        affordable = max(1, _GRADIENT_VALUES // sum(parameter.numel() for parameter in self.parameters))
        wanted = _round_up(batch_size + _VMAP_DEVIATIONS * deviation, _VMAP_ROW_MULTIPLE)
        return min(wanted, affordable, _MOST_ROWS)

    def _add_alone(self, row: int, totals: list[Tensor]) -> None:
        try:
            gradients = self._gradients.of_record(row)
        except RECORD_ERRORS as error:
            log_skipped_record(error)
            return
        only_place = torch.zeros(1, dtype=torch.long)
        self._add_formed([gradient[None] for gradient in gradients], only_place, totals)

    def _add_group(self, group: list[Tensor], places: Tensor, totals: list[Tensor]) -> None:
        """Add records that take those places in a group of the fixed size, whose other rows are zeros."""
        size = self._group_size
        error = self._try_group([_padded(tensor, places, size) for tensor in group], places, totals)
        if error is None:
            return
        if size == 1:
            log_skipped_record(error)
            return
        # Each goes in a group of its own copies, so that its kernels and its place stay the same.
        for index, place in enumerate(places):
            copies = [torch.stack([tensor[index]] * size) for tensor in group]
            error = self._try_group(copies, place[None], totals)
            if error is not None:
                log_skipped_record(error)

    def _try_group(self, group: list[Tensor], places: Tensor, totals: list[Tensor]) -> BaseException | None:
        """Add the records at those places of a full group, or add nothing and return the error."""
        try:
            if self.method == "ghost":
                layers = self._gradients.of_layers(*group)
            else:
                gradients = self._gradients.of_stack(group, self._copies)
        except RECORD_ERRORS as error:
            return error
        if self.method == "ghost":
            self._add_ghost(layers, places, totals)
        else:
            self._add_formed(gradients, places, totals)
        return None

    def _add_ghost(
        self, layers: list[tuple[nn.Module, Tensor, Tensor]], places: Tensor, totals: list[Tensor]
    ) -> None:
        """Ghost clipping: a linear layer's gradient for one record is its backprop times its activation."""
        layers = [
            (layer, activation[places].double(), backprop[places].double())
            for layer, activation, backprop in layers
        ]
        squares = torch.zeros(len(places), dtype=torch.float64, device=places.device)
        for layer, activation, backprop in layers:
            trainable = _trainable_names(layer)
            if "weight" in trainable:
                squares += _squared_lengths(backprop) * _squared_lengths(activation)
            if "bias" in trainable:
                squares += _squared_lengths(backprop)
        counted = slice(None) if squares.isfinite().all() else squares.isfinite()
        factors = self._factors(squares[counted].sqrt())

        remaining = iter(totals)
        for layer, activation, backprop in layers:
            clipped = backprop[counted] * factors[:, None]
            for name in _trainable_names(layer):
                gradient = clipped.T @ activation[counted] if name == "weight" else clipped.sum(0)
                next(remaining).add_(gradient)

    def _add_formed(self, gradients: list[Tensor], places: Tensor, totals: list[Tensor]) -> None:
        """Clip and add the rows at those places of each parameter's gradients."""
        in_float64 = any(gradient.dtype == torch.float64 for gradient in gradients)
        precision = torch.float64 if in_float64 else torch.float32
        gradients = [gradient.reshape(len(gradient), -1).to(precision) for gradient in gradients]
        norms = torch.stack([_lengths(gradient) for gradient in gradients]).norm(dim=0)
        finite = norms.isfinite()
        factors = torch.zeros_like(norms)
        factors[places] = torch.where(finite, self._factors(norms), 0)[places]
        if not finite.all():
            gradients = [torch.where(finite[:, None], gradient, 0) for gradient in gradients]
        for gradient, total in zip(gradients, totals, strict=True):
            total += (factors.to(precision) @ gradient).view_as(total)

    def _factors(self, norms: Tensor) -> Tensor:
        return self._clip / (norms * NORM_MARGIN).clamp(min=self._clip)


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except RECORD_ERRORS:
        return False
    return True


def _round_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)


def _trainable_names(layer: nn.Module) -> list[str]:
    return [name for name, parameter in layer.named_parameters() if parameter.requires_grad]


def _padded(values: Tensor, places: Tensor, rows: int) -> Tensor:
    """Return so many rows, with the values in those places and zeros in the rest."""
    padded = values.new_zeros(rows, *values.shape[1:])
    padded[places.to(values.device)] = values
    return padded


def _squared_lengths(rows: Tensor) -> Tensor:
    """Return each row's squared length, which is never too small."""
    squares: Tensor = torch.linalg.vector_norm(rows, dim=1).square()
    return squares + _LEAST_SQUARE


def _lengths(rows: Tensor) -> Tensor:
    """Return each row's length in float64, from short runs: a long sum in float32 loses small terms."""
    whole = rows.shape[1] - rows.shape[1] % _RUN_LENGTH
    runs = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, _RUN_LENGTH)), dim=2)
    lengths: Tensor = torch.linalg.vector_norm(torch.cat([runs, rows[:, whole:]], 1).double(), dim=1)
    return lengths


def _flattens_records(layer: nn.Module) -> bool:
    return type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)


def _suits_ghost_clipping(network: nn.Module, blank: object) -> bool:
    """Ghost clipping is right only where each weight meets each record once, and nothing else happens."""
    if not isinstance(blank, list | tuple) or [type(part) for part in blank] != [Tensor, Tensor]:
        return False
    if type(network) is not nn.Sequential or len(network) != len(list(network.children())):
        return False
    if any(has_hooks(module) or "forward" in vars(module) for module in network.modules()):
        return False
    # A linear layer that is given more than one vector a record meets that record several times.
    one_vector = blank[0].ndim == 2 or _flattens_records(network[0])
    simple = all(type(layer) in _ROW_BY_ROW or _flattens_records(layer) for layer in network)
    names = [name for layer in network for name, _ in layer.named_parameters()]
    unshared = len(names) == len(list(network.parameters()))
    return one_vector and simple and unshared and set(names) <= {"weight", "bias"}
