"""A site's two steps: deal its update, and then prove that the update is in range."""

import numpy as np

from simeon.privacy.committee import bounds, field
from simeon.privacy.committee.sharing import Sharing
from simeon.privacy.identity import Identity
from simeon.privacy.protocol import TRAIN, Session, Train, agreed_model, forget, trained_for_a_sum
from simeon.privacy.summation import asked_clip
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import bytes_to_array, expect, in_order
from simeon.types import NamedArrays


class CommitteeSite:
    def __init__(self, session: Session, identity: Identity, train: Train) -> None:
        self._session, self._identity, self._train, self._sharing = session, identity, train, Sharing(session)
        self.party = in_order({TRAIN: self._deal, "prove": self._prove})

    def _deal(self, store: Store, message: Message) -> NamedArrays | None:
        _, context = self._session.terms(message)
        clip = asked_clip(message.fields)
        self._session.begin(store, message)
        request, _ = agreed_model(store, message)
        done = trained_for_a_sum(self._train, store, request)
        if done is None:
            return None
        store["round/numbers"] = bounds.encode(done.update, clip)
        store["round/context"] = bytes_to_array(context)
        # The clip norm is signed, or the coordinator could have all but one site round to zero.
        return self._sharing.deal(
            field.elements(store["round/numbers"]), self._identity, context, "update", clip
        )

    def _prove(self, store: Store, message: Message) -> NamedArrays:
        seed = expect(message.tensors, {"coin": (np.uint8, 32)})["coin"].tobytes()
        bits, context = bounds.prove(store["round/numbers"], seed), store["round/context"].tobytes()
        forget(store)
        return self._sharing.deal(bits, self._identity, context, "proof", seed)
