"""The homomorphic mode's sides, put together."""

import time
from collections.abc import Sequence

import numpy as np

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.privacy.homomorphic.ciphertexts import (
    SLOTS,
    ciphertext_count,
    dump_ciphertexts,
    encrypt,
    new_keys,
)
from simeon.privacy.homomorphic.coordinator import HomomorphicRound
from simeon.privacy.homomorphic.key_holder import KeyHolder
from simeon.privacy.homomorphic.site import HomomorphicSite
from simeon.privacy.identity import Identity
from simeon.privacy.protocol import AggregationProtocol, Train
from simeon.privacy.summation import current_clip, result_of_sum
from simeon.transport.channel import Channel
from simeon.transport.messages import Party, Store
from simeon.types import NamedArrays

_TRIAL_CIPHERTEXTS = 8  # that an estimate is measured on


class Homomorphic(AggregationProtocol):
    """Sites encrypt their updates, the coordinator adds them, and a key holder decrypts the sum."""

    helper_steps = ("key", "decrypt")

    def estimate(self, dimension: int) -> list[str]:
        """Return the time and the traffic of a round, from what a few ciphertexts take on this machine."""
        keys = new_keys()
        start = time.process_time()
        trial = dump_ciphertexts(encrypt(keys, np.zeros(_TRIAL_CIPHERTEXTS * SLOTS, np.uint32)))
        factor = ciphertext_count(dimension) / _TRIAL_CIPHERTEXTS
        seconds = (time.process_time() - start) * factor
        size = trial["ciphertexts"].nbytes * factor
        return [
            f"Each round, a site will encrypt for about {seconds:.2g} s and upload {size / 1e6:,.1f} MB; "
            f"the coordinator will receive {size * self.session.cohort / 1e6:,.1f} MB."
        ]

    def site(self, identity: Identity | None, train: Train) -> Party:
        """Return a site that encrypts its update to the key holder."""
        assert identity is not None
        return HomomorphicSite(self.session, identity, train).party

    def helper(self, identity: Identity) -> Party:
        """Return the key holder."""
        return KeyHolder(self.session, identity).party

    def collect(
        self,
        channel: Channel,
        cohort: Sequence[str],
        model: NamedArrays,
        aggregator: Aggregator,
        store: Store,
    ) -> Result:
        """Have the mean of the updates decrypted. No other rule can run, so `aggregator` is not used."""
        layout = Layout.of(model)
        clip = current_clip(self.session, store)
        decoded = HomomorphicRound(self.session, channel, list(cohort), model, layout.dimension, clip).run()
        return result_of_sum(model, layout, decoded, channel, store)
