"""The two passes over readable updates: measure their Gram matrix, then carry out a rule's plan."""

from collections.abc import Sequence

import numpy as np

from simeon.aggregation.rules.base import Plan, Ranked, Weighted
from simeon.aggregation.rules.gram import Gram, majority_radii, remainder, squared_distances
from simeon.arrays.buffers import is_variance, mend_variance, weighted_median
from simeon.arrays.entries import first_values, is_copy
from simeon.arrays.integers import vote
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import label, placed
from simeon.types import Array

_SAMPLE = 1024  # columns from which to guess a good centre


class Passes:
    """A round's points: the replies, the anchor if the rule has one, and last the origin.

    Row i of the back end is reply i, and row n is the base model if there is one.
    """

    def __init__(
        self,
        layout: Layout,
        replies: Sequence[list[Array]],
        base: list[Array] | None,
        anchored: bool,
        anchor: Array | None,
    ) -> None:
        self._layout, self._replies, self._base = layout, replies, base
        rows = [*replies] if base is None else [*replies, base]
        self._spare = None if anchor is None else layout.vector()
        if self._spare is not None:  # the anchor is an update, whereas the rows are models
            self._spare[...] = placed(anchor, layout.device)
            rows.append(layout.split(self._spare))
            for part, start in zip(rows[-1], base or [], strict=False):
                part += start
        self._rows = layout.rows(rows)
        origin = self._rows.zero if base is None else len(replies)
        anchors = [origin if anchor is None else len(rows) - 1] * anchored
        self._points = np.array([*range(len(replies)), *anchors, origin])
        self._measured = False

    def gram(self) -> Gram:
        rows, centre = self._rows, len(self._points) - 1
        if self._base is None and rows.width > 16 * _SAMPLE:  # these may be whole models
            _, centre = self._settle(centre, range(rows.width // 2, rows.width // 2 + _SAMPLE))
        points, centre = self._settle(centre, None)
        squares = np.sort(points.diagonal())
        typical = squares[len(squares) // 2]
        underflowed = typical < 1e-24 * rows.width
        # Clipping can bring a distant reply in among whole models, and its digits must hold there.
        stretched = min(points[-1, -1], squares[-2]) > 1e6 * typical
        if rows.precision == np.float32 and (underflowed or stretched):
            rows.precision = np.dtype(np.float64)
            points, _ = self._settle(centre, None)
        self._measured = True
        return Gram(points)

    def _settle(self, centre: int, columns: range | None) -> tuple[Array, int]:
        """Measure about `centre`, and move it into the majority while it is too far off for precision."""
        n, count = len(self._replies), len(self._points)
        for _ in range(8):
            others = (np.arange(count) != centre).nonzero()[0]
            points = np.zeros((count, count))
            points[others[:, None], others] = self._rows.gram(
                self._points[others], self._points[centre], columns
            )
            radii = majority_radii(squared_distances(points[:n, :n]))
            best = int(radii.argmin())
            if points[best, best] <= 100 * radii[best]:
                break
            centre = best
        return points, centre

    def apply(self, plan: Plan) -> tuple[list[Array], dict[int, str]]:
        """The aggregate's tensors, in the layout's order; and, by row, why a reply was outvoted on one."""
        layout, replies = self._layout, self._replies
        out = layout.empty()
        if isinstance(plan, Weighted):
            self._sum(plan, out)
            say = abs(plan.coefficients)
        else:
            self._rank(plan, out)
            say = np.ones(len(replies)) if plan.mixing is None else abs(plan.mixing).sum(0)
        self._restore_frozen(out, say)
        seniority = plan.seniority if isinstance(plan, Weighted) else None
        outvoted: dict[int, str] = {}
        for i, name in enumerate(layout.names):
            if i >= layout.floats:
                start = None if self._base is None else self._base[i]
                value, strays = vote([reply[i] for reply in replies], start, seniority)
                out.append(value)
                for row in strays:
                    outvoted.setdefault(
                        row, f"its {label(name)} departs from the majority's, and was outvoted"
                    )
            elif is_variance(name) and (out[i] < 0).any():
                self._mend(i, out[i], say)
        return out, outvoted

    def _restore_frozen(self, out: list[Array], say: Array) -> None:
        """Give back, bit for bit, each float tensor that no reply with a say changed.

        Sums lose the sign of a zero, and a rule that clips or has an anchor moves all tensors alike.
        """
        heard = [reply for reply, share in zip(self._replies, say, strict=True) if share]
        if len(heard) < 2:  # one reply cannot show that a tensor is frozen
            heard = list(self._replies)
        if self._base is None and len(out) == 1:
            return  # a lone tensor is the update itself, for the rule to act on
        original = heard[0] if self._base is None else self._base
        floats = len(out)
        glances = zip(first_values(original[:floats]), first_values(heard[-1][:floats]), strict=True)
        for i, (before, after) in enumerate(glances):
            if before != after or is_copy(out[i], original[i]):
                continue
            if all(is_copy(reply[i], original[i]) for reply in heard):
                out[i][...] = original[i]

    def _affine(self, coefficients: Array) -> Array:
        """Coefficients over the updates, as shares of every point."""
        shares = np.zeros((*coefficients.shape[:-1], len(self._points)))
        shares[..., : coefficients.shape[-1]] = coefficients
        shares[..., -1] = remainder(coefficients)
        return shares

    def _sum(self, plan: Weighted, out: list[Array]) -> None:
        shares = self._affine(np.append(plan.coefficients, plan.anchor) if plan.anchor else plan.coefficients)
        self._screen_unread(shares != 0)
        # About the heaviest point, so that one chosen update, or many equal ones, come back exactly.
        self._rows.weighted_sum(self._points, self._points[shares.argmax()], shares, out)

    def _rank(self, plan: Ranked, out: list[Array]) -> None:
        n, rows = len(self._replies), self._rows
        shares = None if plan.mixing is None else self._affine(plan.mixing)
        used = np.arange(len(self._points)) < n if shares is None else abs(shares).sum(0) > 0
        self._screen_unread(used)
        if shares is None:
            rows.order_statistic(self._points[used], rows.zero, None, plan.keep, plan.nearest, out)
        elif np.count_nonzero(shares) == len(shares):  # a selection, with nothing to multiply
            rows.order_statistic(
                self._points[shares.argmax(1)], rows.zero, None, plan.keep, plan.nearest, out
            )
        else:
            centre = self._points[shares.sum(0).argmax()]
            rows.order_statistic(self._points[used], centre, shares[:, used], plan.keep, plan.nearest, out)

    def _screen_unread(self, used: Array) -> None:
        """Look at the rows that no pass would, so that their faults are named under every rule."""
        if not self._measured and len(unread := self._points[~used & (self._points != self._rows.zero)]):
            self._rows.gram(unread, self._rows.zero)

    def _mend(self, index: int, variance: Array, say: Array) -> None:
        sent = [reply[index] for reply in self._replies]
        if self._base is not None:
            if not is_copy(variance, self._base[index]):
                mend_variance(variance, self._base[index])
        elif sum(bool(part.min() >= 0) for part in sent) > len(sent) / 2:
            # Without a base these may be changes, which can be negative. Here most sent variances.
            mend_variance(variance, weighted_median(sent, np.ones_like(say)))

    def update(self, aggregate: list[Array]) -> Array:
        """The next anchor: the aggregate less the base. It overwrites this round's, so call it last."""
        vector = self._layout.vector() if self._spare is None else self._spare
        for i, part in enumerate(self._layout.split(vector)):
            part[...] = aggregate[i]
            if self._base is not None:
                part -= self._base[i]
        return vector
