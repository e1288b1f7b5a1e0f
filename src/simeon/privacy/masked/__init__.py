"""The `masked` mode: secure aggregation after Bonawitz et al. (2017) and Bell et al. (2020).

docs/protocols.md has the steps, and the argument for them.
"""

from collections.abc import Sequence

import numpy as np

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.privacy.identity import Identity
from simeon.privacy.masked.coordinator import Unmasking
from simeon.privacy.masked.site import MaskedSite
from simeon.privacy.protocol import TRAIN, AggregationProtocol, Train, result_of_update
from simeon.privacy.summation import Summation, first_clip
from simeon.transport.channel import Channel
from simeon.transport.messages import Party, Store
from simeon.types import NamedArrays


class Masked(AggregationProtocol):
    site_steps = ("keys", "shares", TRAIN, "confirm", "unmask")

    def estimate(self, dimension: int) -> list[str]:
        Summation(self.session, dimension, self.session.cohort, first_clip(self.session), 1)
        return []

    def site(self, identity: Identity | None, train: Train) -> Party:
        assert identity is not None
        return MaskedSite(self.session, identity, train).party

    def collect(
        self, post: Channel, cohort: Sequence[str], model: NamedArrays, aggregator: Aggregator, store: Store
    ) -> Result:
        clip = float(store.get("clip", first_clip(self.session)))
        update, clip, note = Unmasking(self.session, post, list(cohort), model, clip).run()
        store["clip"] = np.array(clip)
        return result_of_update(model, update, post.rejected, store, note)
