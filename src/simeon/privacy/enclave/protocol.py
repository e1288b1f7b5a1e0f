"""The enclave mode's sides, put together."""

from collections.abc import Sequence

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.privacy.enclave.coordinator import EnclaveRound
from simeon.privacy.enclave.helper import EnclaveHelper
from simeon.privacy.enclave.site import EnclaveSite
from simeon.privacy.identity import Identity
from simeon.privacy.protocol import TRAIN, AggregationProtocol, Train, result_of_update
from simeon.transport.channel import Channel
from simeon.transport.messages import Party, Store
from simeon.types import NamedArrays


class Enclave(AggregationProtocol):
    """Sites seal their updates to attested hardware, which runs the rule and releases only the aggregate."""

    site_steps = ("nonce", TRAIN)
    helper_steps = ("attest", "aggregate")

    def site(self, identity: Identity | None, train: Train) -> Party:
        """Return a site that checks the enclave's evidence before it trains."""
        assert identity is not None
        return EnclaveSite(self.session, identity, train).party

    def helper(self, identity: Identity) -> Party:
        """Return the enclave. It has a key in memory, so the same party must take both steps of a round."""
        return EnclaveHelper(self.session).party

    def collect(
        self,
        channel: Channel,
        cohort: Sequence[str],
        model: NamedArrays,
        aggregator: Aggregator,
        store: Store,
    ) -> Result:
        """Fetch the enclave's aggregate. It has the rule and its memory, so `aggregator` is not used."""
        layout = Layout.of(model)
        update, faults = EnclaveRound(self.session, channel, list(cohort), model, layout.dimension).run()
        return result_of_update(model, layout, update, faults | channel.rejected, store)
