"""What holders decide from the opened Gram matrix: the weights, and the state for the next round."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from simeon.aggregation.rules.base import Cohort, Weighted
from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.memory import Memory
from simeon.aggregation.rules.names import describe
from simeon.errors import FileError, ModelError, RefusalError
from simeon.privacy.protocol import Session
from simeon.privacy.spreading import Spread, spread, still_spread
from simeon.storage import Format, nest, unnest
from simeon.transport.payloads import json_to_array, stored_json
from simeon.types import Array

VERDICT = Format("committee state", 1)
UNIT = 2**30  # a weight of one
FIRST_CLIP = 16.0
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Verdict:
    """One round's outcome, which is also the holders' state until the next."""

    head: dict[str, Any]
    """The round, a count of all rounds, the next clip norm, the rule and the sites.

    The rule's reasons are not here: the coordinator sees how long a sealed verdict is.
    """
    weights: Array
    memory: Memory

    @classmethod
    def first(cls, session: Session) -> "Verdict":
        head = {"serial": 0, "clip": session.privacy.clip or FIRST_CLIP, "rule": describe(session.rule)}
        return cls(head, np.zeros(0, np.int64), Memory())

    def dump(self) -> bytes:
        memory, head = self.memory, VERDICT.stamp(self.head | {"ids": list(self.memory.ids)})
        arrays = (
            {"head": json_to_array(head), "weights": self.weights}
            | nest("by_client", memory.by_client)
            | nest("overall", memory.overall)
        )
        return save({name: np.asarray(array, order="C") for name, array in arrays.items()})

    @classmethod
    def load(cls, content: bytes) -> "Verdict":
        try:
            arrays = load(content)
            head = VERDICT.upgrade(stored_json(arrays, "head"), "a holder's state")
            own = {key: value for key, value in head.items() if key not in ("ids", "format", "version")}
            memory = Memory(tuple(head["ids"]), unnest("by_client", arrays), unnest("overall", arrays))
            return cls(own, arrays["weights"], memory)
        except (SafetensorError, ValueError, KeyError, TypeError, FileError) as error:
            raise ModelError(f"a holder's state cannot be read: {error}") from None

    def following(
        self, session: Session, round: int, sites: list[str], gram: Array, dimension: int, comparable: int
    ) -> tuple["Verdict", Spread]:
        """Run the rule, and spread its weights over `comparable` sites. `gram` is in the updates' units."""
        points = np.pad(gram, (0, 1))
        sizes = np.array([session.weight(site) for site in sites])
        cohort = Cohort(tuple(sites), dimension, lambda: Gram(points), sizes)
        memory = self.memory if self.head["rule"] == describe(session.rule) else Memory()
        plan, memory = session.rule.plan(cohort, memory)
        if not isinstance(plan, Weighted) or plan.anchor or not 0 < abs(plan.coefficients).sum() <= 4:
            raise RefusalError("the rule's plan is not a weighted sum of the updates")
        head = {
            "serial": self.head["serial"] + 1,
            "round": round,
            "clip": _next_clip(self.head["clip"], math.sqrt(np.median(gram.diagonal()))),
            "rule": describe(session.rule),
            "sites": sites,
        }
        lengths = np.sqrt(gram.diagonal())
        safe = spread(plan, cohort, lengths, comparable)
        assert isinstance(safe.plan, Weighted)
        weights = np.rint(UNIT * safe.plan.coefficients).astype(np.int64)
        if not still_spread(weights, lengths, comparable):
            weights[:] = 0
        return Verdict(head, weights, memory), safe

    def agrees(self, other: "Verdict") -> bool:
        """Up to the rounding by which one machine's BLAS differs from another's."""
        ours, theirs = (
            {"weights": v.weights / UNIT}
            | nest("by_client", v.memory.by_client)
            | nest("overall", v.memory.overall)
            for v in (self, other)
        )
        if self.head != other.head or self.memory.ids != other.memory.ids or ours.keys() != theirs.keys():
            return False
        return all(
            ours[name].shape == theirs[name].shape
            and np.allclose(ours[name], theirs[name], _TOLERANCE, _TOLERANCE)
            for name in ours
        )


def _next_clip(clip: float, median: float) -> float:
    """A power of two from two to four times the median norm. At either end of the scale, that is unknown."""
    target = 16 * clip if median > 0.99 * clip else 2 * median or clip / 2**16
    return float(2.0 ** min(max(math.ceil(math.log2(target)), -40), 40))
