"""The masked mode's sides, put together."""

from collections.abc import Sequence

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.privacy.identity import Identity
from simeon.privacy.masked.coordinator import MaskedRound
from simeon.privacy.masked.site import MaskedSite
from simeon.privacy.protocol import TRAIN, AggregationProtocol, Train
from simeon.privacy.summation import Summation, current_clip, first_clip, result_of_sum
from simeon.transport.channel import Channel
from simeon.transport.messages import Party, Store
from simeon.types import NamedArrays


class Masked(AggregationProtocol):
    """Sites hide their updates under masks that cancel in the sum. There are no helpers."""

    site_steps = ("keys", "shares", TRAIN, "confirm", "unmask")

    def estimate(self, dimension: int) -> list[str]:
        """Raise a SettingError if the sum could overflow. The cost is not worth a sentence."""
        Summation(self.session, dimension, self.session.cohort, first_clip(self.session), round=1)
        return []

    def site(self, identity: Identity | None, train: Train) -> Party:
        """Return a site that masks its update, and holds shares of its neighbours' secrets."""
        assert identity is not None
        return MaskedSite(self.session, identity, train).party

    def collect(
        self,
        channel: Channel,
        cohort: Sequence[str],
        model: NamedArrays,
        aggregator: Aggregator,
        store: Store,
    ) -> Result:
        """Unmask the mean of the updates. No other rule can run on it, so `aggregator` is not used."""
        layout = Layout.of(model)
        clip = current_clip(self.session, store)
        decoded = MaskedRound(self.session, channel, list(cohort), model, layout.dimension, clip).run()
        return result_of_sum(model, layout, decoded, channel, store)
