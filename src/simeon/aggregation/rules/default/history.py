"""What the default rule remembers of a round's clients, and the keys under which it is stored."""

import numpy as np

from simeon.aggregation.rules.default.agreement import Dissent
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array, ClientId

_PAST_WEIGHT = 0.9  # of a pair's history, against 1 for its latest round


class History:
    """The past of one round's clients, in their order. It gathers what the round adds for the next memory.

    Attributes:
        age: For how many rounds each client has been trusted.
        seats: How many votes a round usually has.
        dissent: The clients' strikes.
        attendance: How many rounds each client has been in, with this one. The latest count most.
    """

    def __init__(self, memory: Memory, ids: tuple[ClientId, ...]) -> None:
        n = len(ids)
        self._memory = memory
        self._ids = ids
        self._past = memory.select(ids).by_client
        self._shared_rounds = _PAST_WEIGHT * self._past.get("met", np.zeros((n, n))) + 1
        self._averages: dict[str, Array] = {}
        zeros = np.zeros(n)
        self.age = self._past.get("age", zeros)
        self.seats = float(memory.overall.get("seats", n))
        self.dissent = Dissent(
            support=self._past.get("support", zeros),
            strikes=self._past.get("strikes", zeros),
            best_clarity=float(memory.overall.get("clarity", 0)),
        )
        self.attendance = self._shared_rounds.diagonal()

    def past_cosines(self, default: Array) -> Array:
        """Return each pair's mean cosine before this round, or `default` in a federation's first round."""
        return self._past.get("cosine", default)

    def add_likeness(self, likeness: Array) -> Array:
        """Add this round's likeness of each pair, and return the running mean."""
        return self._add("likeness", likeness)

    def add_covariances(self, covariances: Array) -> Array:
        """Add this round's covariance of each pair, and return the running mean."""
        return self._add("covariance", covariances)

    def add_cosines(self, cosines: Array) -> Array:
        """Add this round's cosine of each pair, and return the running mean."""
        return self._add("cosine", cosines)

    def next_memory(self, age: Array, seats: float, dissent: Dissent) -> Memory:
        """Return the memory for the next round, with these values and the running means."""
        memory = self._memory.updated(
            self._ids,
            met=self._shared_rounds,
            **self._averages,
            age=age,
            support=dissent.support,
            strikes=dissent.strikes,
        )
        return memory.noting(seats=np.array(seats), clarity=np.array(dissent.best_clarity))

    def _add(self, key: str, values: Array) -> Array:
        """Return the mean over the rounds that each pair has shared, the latest counting most."""
        if key in self._past:
            values = self._past[key] + (values - self._past[key]) / self._shared_rounds
        self._averages[key] = values
        return values
