"""A site's one step: check the key holder's key, train, and encrypt the update under that key."""

from simeon.privacy.homomorphic.ciphertexts import (
    PUBLIC_KEY,
    ciphertext_count,
    dump_ciphertexts,
    encrypt,
    load_key,
)
from simeon.privacy.identity import Identity
from simeon.privacy.protocol import TRAIN, Session, Train
from simeon.privacy.settings import KEY_HOLDER
from simeon.privacy.steps import in_order, read_clip, split_agreed_model, train_and_blur
from simeon.privacy.summation import Summation
from simeon.transport.messages import Message, Store
from simeon.types import NamedArrays


class HomomorphicSite:
    """A site's side of the homomorphic mode. `party` takes its step."""

    def __init__(self, session: Session, identity: Identity, train: Train) -> None:
        self._session = session
        self._identity = identity
        self._train = train
        self.party = in_order({TRAIN: self._upload})

    def _upload(self, store: Store, message: Message) -> NamedArrays | None:
        """Send the encrypted update, with a receipt that shows the key holder that this site took part."""
        clip = read_clip(message)
        cohort, context = self._session.terms(message, clip)
        self._session.begin(store, message)
        request, signed_key = split_agreed_model(store, message)
        self._session.keys[KEY_HOLDER].verify(signed_key, PUBLIC_KEY, context, "key")
        contribution = train_and_blur(self._train, store, request)
        if contribution is None:
            return None
        dimension = len(contribution.update)
        summation = Summation(self._session, dimension, len(cohort), clip, message.round)
        words = summation.encode(contribution, self._identity.name)
        # It names the size, or one request could hold every site's ciphertexts side by side.
        receipt = self._identity.sign({}, context, "encrypted", ciphertext_count(dimension))
        ciphertexts = encrypt(load_key(signed_key["key"]), words)
        return {**dump_ciphertexts(ciphertexts), **receipt}
