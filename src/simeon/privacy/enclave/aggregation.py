"""What the enclave does with the updates, once it has opened them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.aggregation.evidence import Evidence
from simeon.aggregation.rules.base import Cohort, Plan, Rule, Weighted
from simeon.aggregation.rules.memory import Memory
from simeon.aggregation.rules.names import describe
from simeon.errors import QuorumError, RefusalError
from simeon.limits import MAX_MAGNITUDE
from simeon.privacy.protocol import Session, joined, keep_view
from simeon.privacy.rounding import length_of
from simeon.privacy.spreading import Spread, ranking_factors, shortening_note, spread
from simeon.storage import nest, unnest
from simeon.transport.messages import Store
from simeon.transport.payloads import json_to_array, stored_json


class _NothingToReleaseError(Exception):
    """Too few updates have any length to hide the others. Its argument is the sites that were heard."""


class _Spreading(Rule):
    """The session's rule for one round, with a plan that isolates no site."""

    def __init__(self, session: Session, updates: Mapping[Any, Any], cohort_size: int) -> None:
        self._rule = session.rule
        self._updates = updates
        self.least_sites = max(session.rule.quorum, session.privacy.quorum(cohort_size))
        self._comparable = session.privacy.comparable(cohort_size)
        self.outcome: Spread | None = None

    @property
    def quorum(self) -> int:
        return self._rule.quorum

    @property
    def needs(self) -> Evidence:
        return self._rule.needs & ~Evidence.REPORTED_COUNTS

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        # Asking for the Gram matrix also has unsound updates left out, before they are counted or measured.
        anchors = int(Evidence.PREVIOUS_AGGREGATE in self.needs)
        if len(cohort.gram) - anchors < self.least_sites:
            raise RefusalError(f"an aggregate needs {self.least_sites} sites, and has {len(cohort)}")
        plan, memory = self._rule.plan(cohort, memory)
        # Not from that matrix: it is taken about a centre that colluders could move far from the others.
        lengths = np.array([length_of(self._updates[site]) for site in cohort.ids])
        self.outcome = spread(plan, cohort, lengths, self._comparable)
        plan = self.outcome.plan
        if isinstance(plan, Weighted) and not plan.coefficients @ lengths:
            raise _NothingToReleaseError(cohort.ids)
        return plan, memory


def _shortened(updates: Mapping[str, Any], count: int) -> tuple[dict[str, Any], str | None]:
    """The updates with none much longer than the `count` longest, and a note if that changed any."""
    opened = [site for site, update in updates.items() if isinstance(update, np.ndarray)]
    # Shortening must not make usable, nor count, what the aggregator is about to leave out.
    sound = [site for site in opened if abs(updates[site]).max() <= MAX_MAGNITUDE]
    if len(sound) < count:
        return dict(updates), None
    factors = ranking_factors(np.array([length_of(updates[site]) for site in sound]), count)
    changed = {
        site: updates[site] * float(factor) for site, factor in zip(sound, factors, strict=True) if factor < 1
    }
    return {**updates, **changed}, shortening_note(factors)


def aggregate_hidden(
    session: Session, store: Store, updates: Mapping[str, Any], cohort_size: int, round: int
) -> Result:
    """Run the rule with its memory from `store`, and keep there what the enclave alone saw."""
    rule = session.rule
    header = stored_json(store, "aggregator")
    if header and header["rule"] == describe(rule):
        aggregator = Aggregator.restore(header, unnest("memory", store), rule)
    else:
        aggregator = Aggregator(rule)
    aggregator.sizes = session.sizes
    shortening = None
    if not rule.spreads:
        updates, shortening = _shortened(updates, session.privacy.comparable(cohort_size))
    spreading = _Spreading(session, updates, cohort_size)
    aggregator.rule = spreading
    try:
        result = aggregator.aggregate(updates)
    except _NothingToReleaseError as nothing:
        heard = nothing.args[0]
        rejected = {site: "its update is unusable" for site in updates if site not in heard}
        result = Result(np.zeros_like(updates[heard[0]]), dict.fromkeys(heard, 0.0), rejected)
    except QuorumError:
        raise RefusalError(f"an aggregate needs {spreading.least_sites} sites, and has fewer") from None
    aggregator.rule = rule
    header, arrays = aggregator.snapshot()
    store.update(nest("memory", arrays), aggregator=json_to_array(header))
    assert spreading.outcome is not None
    shares = spreading.outcome.weights
    weights = None if shares is None else dict(zip(result.weights or {}, shares.tolist(), strict=True))
    keep_view(
        store, round, weights, result.reasons, result.rejected, joined(shortening, spreading.outcome.note)
    )
    return result
