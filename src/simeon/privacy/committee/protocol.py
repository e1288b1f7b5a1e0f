"""The committee mode's sides, put together."""

from collections.abc import Sequence

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.privacy.committee.coordinator import CommitteeRound
from simeon.privacy.committee.holder import STEPS, holder_party
from simeon.privacy.committee.site import CommitteeSite
from simeon.privacy.identity import Identity
from simeon.privacy.protocol import TRAIN, AggregationProtocol, Train, result_of_update
from simeon.transport.channel import Channel
from simeon.transport.messages import Party, Store
from simeon.types import NamedArrays


class Committee(AggregationProtocol):
    """Sites deal shares of their updates to holders, who weigh them and release only the weighted sum."""

    site_steps = (TRAIN, "prove")
    helper_steps = STEPS

    def site(self, identity: Identity | None, train: Train) -> Party:
        """Return a site that deals its update, and proves that it is in range."""
        assert identity is not None
        return CommitteeSite(self.session, identity, train).party

    def helper(self, identity: Identity) -> Party:
        """Return a holder."""
        return holder_party(self.session, identity)

    def collect(
        self,
        channel: Channel,
        cohort: Sequence[str],
        model: NamedArrays,
        aggregator: Aggregator,
        store: Store,
    ) -> Result:
        """Open the holders' sum. They run the rule and keep its memory, so `aggregator` is not used."""
        layout = Layout.of(model)
        release = CommitteeRound(self.session, channel, list(cohort), model, layout).run()
        rejected = release.faults | channel.rejected
        for site in cohort:
            # Holders only repeat a sum that they have released, so a ban made since then comes too late.
            if site in channel.banned and site not in release.faults:
                rejected[site] = f"after its update was counted, {rejected[site]}"
        return result_of_update(model, layout, release.update, rejected, store, release.note)
