"""Record-level privacy for any training code: the steps of DP-SGD, charged to a site's ledger."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from simeon.aggregation.rules.base import check_count
from simeon.arrays.tensors import Tensors, as_array, dtype_of, is_float, label
from simeon.errors import SettingError
from simeon.privacy.dp.accounting import Event, calibrate
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.dp.randomness import secret_random
from simeon.privacy.settings import Noise
from simeon.types import Array, Model

AddClipped = Callable[[Array, list[Array], np.random.Generator], None]
"""Adds the clipped gradients of some rows to the totals, in place. The generator is a secret one."""

RECORD_ERRORS = Exception, SystemExit
"""What the user's code may raise at one record, and must not end the round, as that would tell of it."""
NORM_MARGIN = 1 + 1e-5  # on a gradient's norm, for the rounding of the sum
_log = logging.getLogger(__name__)


def steps_per_epoch(records: int, batch_size: int) -> int:
    """Return how many steps take each record once on average."""
    return math.ceil(records / batch_size)


def log_skipped_record(error: BaseException) -> None:
    """Tell the site's own log, and nobody else, that a record's gradient could not be computed."""
    _log.warning("a record counts for nothing in this step, as it raised %r", error)


class RecordPrivacy:
    """One round's private steps at one site. A task finds it in `context.dp`.

    Attributes:
        noise: The run's budget, and the bound on one record's gradient.
        charged: Whether the ledger has seen this round's steps. If not, nothing leaves the site.
    """

    def __init__(self, noise: Noise, ledger: Ledger, rounds: int) -> None:
        self.noise = noise
        self.charged = False
        self._ledger = ledger
        self._rounds = rounds

    def gradients(
        self,
        per_record: Callable[[Array], Model],
        *,
        records: int,
        batch_size: int,
        steps: int,
        like: Model | None = None,
    ) -> Iterator[Model]:
        """Yield a private estimate of the mean gradient for each of the round's steps.

        Each step samples records in secret, clips each one's gradient, and adds noise to their sum. The
        first step charges the ledger for all, so leaving the loop early saves nothing. The guarantee holds
        only if nothing else of the data, not even a mean for scaling it, reaches the model.

        Args:
            per_record: Takes an array of row numbers, and returns an array, or a dict or list of arrays,
                with a gradient for each along the first axis. It is given one row at a time, so that no
                record can affect another, and must read no other row and keep nothing. A gradient that is
                not finite or has another shape, or at which it raises an error, counts as zero.
            records: How many records the site has. This number is not protected.
            batch_size: About how many records a step takes. A step that takes none yields only noise.
            steps: How many steps the round has. The noise is sized for as many in every round.
            like: Arrays with the names and shapes of one gradient, such as the model. Without it, they
                are learnt by calling `per_record` with no rows.

        Raises:
            SettingError: If the shapes cannot be learnt, or if the round has had its steps already.
            BudgetError: If the site's budget cannot bear the steps.
        """
        template = _gradient_of_no_rows(per_record) if like is None else Tensors.of(like)
        first_axis = 1 if like is None else 0
        shapes = [tuple(array.shape[first_axis:]) for array in template.arrays]

        def add_clipped(rows: Array, totals: list[Array], _: np.random.Generator) -> None:
            by_name = dict(zip(template.names, totals, strict=True))
            with np.errstate(all="ignore"):
                for row in rows:
                    try:
                        _add_clipped(Tensors.of(per_record(np.array([row]))), by_name, self.noise.clip)
                    except RECORD_ERRORS as error:  # it would tell of this record
                        log_skipped_record(error)

        for means in self.noisy_means(add_clipped, shapes, records, batch_size, steps):
            gradient = {}
            for name, mean, original in zip(template.names, means, template.arrays, strict=True):
                dtype = dtype_of(original)
                gradient[name] = mean.astype(dtype) if is_float(dtype) else mean
            yield template.like(gradient)

    def plan(self, records: int, batch_size: int, steps: int) -> Event:
        """Return the noise and the rate of sampling of a round of so many steps. It spends nothing."""
        for name, count in {"records": records, "batch_size": batch_size, "steps": steps}.items():
            check_count(name, count, 1)
        rate = 1 / steps_per_epoch(records, batch_size)
        sigma = calibrate("gaussian", self.noise.epsilon, self.noise.delta, rate, steps * self._rounds)
        return Event("gaussian", sigma, rate, steps)

    def noisy_means(
        self,
        add_clipped: AddClipped,
        shapes: Sequence[tuple[int, ...]],
        records: int,
        batch_size: int,
        steps: int,
    ) -> Iterator[list[Array]]:
        """Charge the ledger, and yield each step's noisy mean gradient in float64.

        This is for Simeon's own ways of clipping, which it has to trust. A task calls `gradients`.
        """
        if self.charged:
            raise SettingError(
                "the noise is sized for one series of private steps a round, and this is a second"
            )
        event = self.plan(records, batch_size, steps)
        self._ledger.charge(event, self._rounds)
        self.charged = True
        random = secret_random()
        for _ in range(steps):
            sampled = np.flatnonzero(random.random(records) < event.rate)
            totals = [random.normal(0, event.noise * self.noise.clip, shape) for shape in shapes]
            # A record's place in the batch decides its random draws, such as its dropout mask. Were it
            # known, one more record would shift the others, and so change them all in a known way.
            add_clipped(random.permutation(sampled), totals, random)
            for total in totals:
                total /= event.rate * records  # the expected size, as the true one is secret
            yield totals


def _gradient_of_no_rows(per_record: Callable[[Array], Model]) -> Tensors:
    """Return arrays that have the gradient's shapes after an empty first axis, and tell of no record."""
    try:
        gradient = Tensors.of(per_record(np.empty(0, np.intp)))
    except Exception as error:
        raise SettingError(
            f"per_record was called with no rows, to learn the gradient's shapes, and raised {error!r}. "
            "If it needs a row, give the shapes with like=model"
        ) from error
    for name, array in zip(gradient.names, gradient.arrays, strict=True):
        if tuple(array.shape[:1]) != (0,):
            raise SettingError(
                "per_record must return a gradient for each row, not their sum or mean: "
                f"for no rows, {label(name)} has shape {tuple(array.shape)}"
            )
    return gradient


def _add_clipped(gradient: Tensors, totals: dict[object, Array], clip: float) -> None:
    """Add one record's gradient to the totals. Raises a ValueError, and adds nothing, if it does not fit."""
    parts = {
        name: as_array(name, array).astype(np.float64)
        for name, array in zip(gradient.names, gradient.arrays, strict=True)
    }
    shapes = {name: part.shape for name, part in parts.items()}
    expected = {name: (1, *total.shape) for name, total in totals.items()}
    if shapes != expected:
        raise ValueError(f"its gradient has the shapes {shapes}, not {expected}")
    norm = math.sqrt(sum(np.vdot(part, part) for part in parts.values()))
    if math.isfinite(norm):
        factor = clip / max(norm * NORM_MARGIN, clip)
        for name, part in parts.items():
            totals[name] += factor * part[0]
