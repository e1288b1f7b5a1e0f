"""A site's two steps: deal its update, and then prove that the update is in range."""

import numpy as np

from simeon.privacy.committee import bounds, field
from simeon.privacy.committee.sharing import Sharing
from simeon.privacy.identity import KEY_BYTES, Identity
from simeon.privacy.protocol import TRAIN, Session, Train, forget_round
from simeon.privacy.steps import in_order, read_clip, split_agreed_model, train_and_blur
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import bytes_to_array, expect
from simeon.types import NamedArrays


class CommitteeSite:
    """A site's side of the committee mode. `party` takes its steps in order."""

    def __init__(self, session: Session, identity: Identity, train: Train) -> None:
        self._session = session
        self._identity = identity
        self._train = train
        self._sharing = Sharing(session)
        self.party = in_order({TRAIN: self._deal_update, "prove": self._deal_proof})

    def _deal_update(self, store: Store, message: Message) -> NamedArrays | None:
        """Train, and deal the update to the holders as integers of bounded norm."""
        _, context = self._session.terms(message)
        clip = read_clip(message)
        self._session.begin(store, message)
        request, _ = split_agreed_model(store, message)
        contribution = train_and_blur(self._train, store, request)
        if contribution is None:
            return None
        integers = bounds.encode(contribution.update, clip)
        store["round/numbers"] = integers
        store["round/context"] = bytes_to_array(context)
        # The clip norm is signed, or the coordinator could have all but one site round to zero.
        return self._sharing.deal(field.from_signed(integers), self._identity, context, "update", clip)

    def _deal_proof(self, store: Store, message: Message) -> NamedArrays:
        """Deal the bits of the update's projections on the directions that the holders' coin gives."""
        expect(message.tensors, {"coin": (np.uint8, KEY_BYTES)})
        coin = message.tensors["coin"].tobytes()
        bits = bounds.prove(store["round/numbers"], coin)
        context = store["round/context"].tobytes()
        forget_round(store)
        return self._sharing.deal(bits, self._identity, context, "proof", coin)
