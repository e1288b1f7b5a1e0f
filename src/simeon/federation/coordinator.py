"""The one round loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simeon.aggregator import Aggregator
from simeon.errors import QuorumError
from simeon.federation.record import Round
from simeon.federation.server import Server
from simeon.privacy import clear
from simeon.privacy.parties import Carrier
from simeon.storage import nest, unnest
from simeon.types import Array


@dataclass
class Coordinator:
    """Holds the global model. Its random choices depend on the seed and the round alone."""

    model: dict[str, Array]
    aggregator: Aggregator
    server: Server = field(default_factory=Server)
    per_round: int | None = None
    seed: int = 0
    round: int = 0
    moments: dict[str, Array] = field(default_factory=dict)

    def cohort(self, carrier: Carrier, number: int) -> list[str]:
        sites = list(carrier.sites(number))
        if self.per_round is None or self.per_round >= len(sites):
            return sites
        random = np.random.default_rng([self.seed, 0xC0407, number])
        return [sites[i] for i in sorted(random.choice(len(sites), self.per_round, replace=False))]

    def run_round(self, carrier: Carrier) -> Round:
        """Below quorum, the model stays and the round is recorded as skipped."""
        number = self.round + 1
        try:
            result = clear.collect(carrier, number, self.cohort(carrier, number), self.model, self.aggregator)
        except QuorumError as error:
            entry = Round(
                number, rejected={str(c): why for c, why in error.rejected.items()}, skipped=str(error)
            )
        else:
            self.model, self.moments = self.server.step(self.model, result.value, self.moments)
            entry = Round(
                number, result.weights, result.rejected, result.reasons, result.alarm, result.iterations
            )
        self.round = number
        return entry

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header, memory = self.aggregator.snapshot()
        arrays = nest("model", self.model) | nest("aggregator", memory) | nest("server", self.moments)
        return {"round": self.round, "aggregator": header}, arrays

    def restore(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self.round, stored = header["round"], unnest("model", arrays)
        self.model = {name: stored[name] for name in self.model}
        self.moments = unnest("server", arrays)
        self.aggregator = Aggregator.restore(
            header["aggregator"], unnest("aggregator", arrays), self.aggregator.rule
        )
