"""The default rule. docs/rule.md explains each step, and shows what it is worth."""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.evidence import Evidence
from simeon.aggregation.rules.base import Cohort, Plan, Rule, Weighted, check_choice, shares
from simeon.aggregation.rules.default import agreement, likeness, voting
from simeon.aggregation.rules.default.voting import Electorate
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array

_PAST = 0.9  # the weight of a pair's history, against 1 for its latest round
REASONS = {
    "tenure": "it is new, and earns its weight over its first rounds",
    "reach": "its update lies far from the majority's",
    "copies": "its updates are near-copies of other clients', and copies share one voice",
    "credibility": "it pulls away from the rest harder than most, alone or with others",
    "faction": "it moves in step with a group, far more than clients here otherwise do",
    "dissent": "it pushed against the direction that the others clearly agreed on",
    "opposition": "its updates undo those of particular other clients",
}


@dataclass(frozen=True)
class Simeon(Rule):
    """Start every client at full trust, and mark it down only on evidence.

    It needs no f and no tuning. `without` names steps to leave out, to measure their worth.
    """

    name = "simeon"
    needs = Evidence.GRAM
    without: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        steps = [self.without] if not isinstance(self.without, list | tuple) else self.without
        for step in steps:
            check_choice("a step", step, *REASONS)
        object.__setattr__(self, "without", tuple(steps))

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        n, gram = len(cohort), cohort.gram
        past, overall = memory.select(cohort.ids).by_client, memory.overall
        marks: dict[str, Array] = {}
        kept = {"met": _PAST * past.get("met", np.zeros((n, n))) + 1}

        def mark(step: str, trust: Array) -> Array:
            marks[step] = np.ones(n) if step in self.without else trust
            return marks[step]

        def averaged(name: str, now: Array) -> Array:
            """Over the rounds that each pair has shared, the latest counting most."""
            kept[name] = now if name not in past else past[name] + (now - past[name]) / kept["met"]
            return kept[name]

        age = past.get("age", np.zeros(n))
        voters = Electorate.seated(age * ("tenure" not in self.without), float(overall.get("seats", n)))
        room = voting.room(age, voters)
        tenure = mark("tenure", room * voting.welcome(age, kept["met"].diagonal(), voters))
        near, distances = voting.reach(gram.distances, voters)
        near = mark("reach", near)

        alike = likeness.likeness(distances, near, voters)
        voices = mark("copies", 1 / np.maximum(alike, averaged("likeness", alike)).sum(1))
        covariance = averaged("covariance", likeness.covariance(distances, voices, near, voters))
        trust = tenure * voices * near
        trust = trust * mark("credibility", likeness.credibility(covariance, voices * near, voters))
        trust = trust * mark("faction", likeness.faction(covariance, voters))

        cosines = agreement.cosines(gram, voters)
        habits = past.get("cosine", cosines)
        dissent = agreement.Dissent.recall(past, overall, n).after(cosines, habits, trust, voices, voters)
        trust = trust * mark("dissent", dissent.trust)
        trust = trust * mark("opposition", agreement.opposition(averaged("cosine", cosines), trust, voters))

        trust = voting.keep_majority(trust, near, voters)
        kept |= {
            "age": voting.aged(age, trust / tenure, room),
            "support": dissent.support,
            "strikes": dissent.strikes,
        }
        memory = memory.updated(cohort.ids, **kept).noting(
            seats=np.array(voters.seats), clarity=np.array(dissent.best)
        )
        reasons = {
            cohort.ids[i]: REASONS[min(marks, key=lambda step: marks[step][i])]
            for i in np.flatnonzero(trust < 0.5 * np.sort(trust)[-(n // 4) - 1])
        }
        return Weighted(shares(trust * cohort.sizes), reasons=reasons, seniority=voters.votes), memory
