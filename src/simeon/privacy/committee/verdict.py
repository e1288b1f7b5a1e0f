"""What holders decide from the opened Gram matrix: the weights, and the state for the next round."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from simeon.errors import FileError, ModelError, RefusalError
from simeon.privacy.messages import kept, recalled
from simeon.privacy.protocol import Session
from simeon.rules.base import Cohort, Weighted
from simeon.rules.gram import Gram
from simeon.rules.memory import Memory
from simeon.rules.names import describe
from simeon.storage import Format, nest, unnest
from simeon.types import Array

VERDICT = Format("committee state", 1)
UNIT = 2**30  # a weight of one
FIRST_CLIP = 16.0
_SPREAD = 2.5  # the fewest sites that a sum may in effect be made of
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Verdict:
    """One round's outcome, which is also the holders' state until the next."""

    head: dict[str, Any]
    """The round, a count of all rounds, the next clip norm, the rule, the sites and the reasons."""
    weights: Array
    memory: Memory

    @classmethod
    def first(cls, session: Session) -> "Verdict":
        head = {"serial": 0, "clip": session.privacy.clip or FIRST_CLIP, "rule": describe(session.rule)}
        return cls(head, np.zeros(0, np.int64), Memory())

    def dump(self) -> bytes:
        memory, head = self.memory, VERDICT.stamp(self.head | {"ids": list(self.memory.ids)})
        arrays = (
            {"head": kept(head), "weights": self.weights}
            | nest("by_client", memory.by_client)
            | nest("overall", memory.overall)
        )
        return save({name: np.asarray(array, order="C") for name, array in arrays.items()})

    @classmethod
    def load(cls, content: bytes) -> "Verdict":
        try:
            arrays = load(content)
            head = VERDICT.upgrade(recalled(arrays, "head"), "a holder's state")
            own = {key: value for key, value in head.items() if key not in ("ids", "format", "version")}
            memory = Memory(tuple(head["ids"]), unnest("by_client", arrays), unnest("overall", arrays))
            return cls(own, arrays["weights"], memory)
        except (SafetensorError, ValueError, KeyError, TypeError, FileError) as error:
            raise ModelError(f"a holder's state cannot be read: {error}") from None

    def following(
        self, session: Session, round: int, sites: list[str], gram: Array, dimension: int
    ) -> "Verdict":
        """Run the rule. `gram` is in the updates' own units."""
        points, sizes = np.pad(gram, (0, 1)), np.array([session.weight(site) for site in sites])
        memory = self.memory if self.head["rule"] == describe(session.rule) else Memory()
        plan, memory = session.rule.plan(Cohort(tuple(sites), dimension, lambda: Gram(points), sizes), memory)
        if not isinstance(plan, Weighted) or plan.anchor or not 0 < abs(plan.coefficients).sum() <= 4:
            raise RefusalError("the rule's plan is not a weighted sum of the updates")
        head = {
            "serial": self.head["serial"] + 1,
            "round": round,
            "clip": _next_clip(self.head["clip"], math.sqrt(np.median(gram.diagonal()))),
            "rule": describe(session.rule),
            "sites": sites,
            "reasons": dict(plan.reasons),
        }
        return Verdict(head, np.rint(UNIT * _spread(plan.coefficients)).astype(np.int64), memory)

    def agrees(self, other: "Verdict") -> bool:
        """Up to the rounding by which one machine's BLAS differs from another's."""
        ours, theirs = (
            {"weights": v.weights / UNIT}
            | nest("by_client", v.memory.by_client)
            | nest("overall", v.memory.overall)
            for v in (self, other)
        )
        heads = [{key: value for key, value in v.head.items() if key != "reasons"} for v in (self, other)]
        if heads[0] != heads[1] or self.memory.ids != other.memory.ids or ours.keys() != theirs.keys():
            return False
        return all(
            ours[name].shape == theirs[name].shape
            and np.allclose(ours[name], theirs[name], _TOLERANCE, _TOLERANCE)
            for name in ours
        )


def _spread(weights: Array) -> Array:
    """Mixed with equal weights as far as needed, so that the sum is never nearly one site's update."""
    equal = np.full(len(weights), weights.sum() / len(weights))
    allowed = weights.sum() ** 2 * (1 / _SPREAD - 1 / len(weights))
    excess = (weights - equal) @ (weights - equal)
    return weights if excess <= allowed else equal + (weights - equal) * math.sqrt(allowed / excess)


def _next_clip(clip: float, median: float) -> float:
    """A power of two from two to four times the median norm. At either end of the scale, that is unknown."""
    target = 16 * clip if median > 0.99 * clip else 2 * median or clip / 2**16
    return float(2.0 ** min(max(math.ceil(math.log2(target)), -40), 40))
