"""How holders talk through the coordinator: signed, sealed, and bound to all that came before."""

from collections.abc import Mapping

import numpy as np

from simeon.errors import RefusalError
from simeon.limits import MAX_STATE_BYTES
from simeon.privacy.committee.sharing import Sharing
from simeon.privacy.identity import KEY_BYTES, SEAL_BYTES, Identity, seal, unseal
from simeon.privacy.protocol import Session
from simeon.storage import unnest
from simeon.transport.payloads import Shapes, digest, unbundle
from simeon.types import Array, NamedArrays

Broadcasts = Mapping[str, NamedArrays]
"""What each holder sent at one step: tensors for all to see, a box for each holder, and a signature."""


class Transcript:
    """One party's running `digest` of all that holders have broadcast in a round.

    Every broadcast is signed and sealed under it, so holders who were shown different things cannot verify
    each other from then on.
    """

    def __init__(self, session: Session, sharing: Sharing, cohort_size: int, digest: bytes) -> None:
        self._keys = session.keys
        self._sharing = sharing
        self._cohort_size = cohort_size
        self.digest = digest

    def broadcast(
        self, sender: Identity, step: str, public: NamedArrays, private: Mapping[str, bytes]
    ) -> NamedArrays:
        """Return a holder's signed broadcast: the `public` tensors, and each holder's `private` box."""
        boxes = [
            seal(private[holder], self._keys[holder].sealing_key, self.digest, step, sender.name)
            for holder in self._sharing.holders
        ]
        return sender.sign({**public, "boxes": np.array(boxes)}, self.digest, step)

    def verify(self, sender: str, step: str, broadcast: NamedArrays) -> bytes:
        """Return a broadcast's digest. Raises an InvalidMessage if it is malformed, forged or stale."""
        return self._keys[sender].verify(broadcast, self._shapes(step), self.digest, step)

    def record(self, step: str, broadcasts: Broadcasts) -> None:
        """Verify one step's broadcasts, and add them to the transcript."""
        digests = [self.verify(sender, step, broadcast) for sender, broadcast in broadcasts.items()]
        self.digest = digest(self.digest, *digests)

    def receive(
        self, recipient: Identity, step: str, tensors: NamedArrays
    ) -> tuple[Broadcasts, dict[str, bytes]]:
        """Record the broadcasts that the coordinator relayed. Return them, and what each sealed for us.

        Raises a RefusalError unless they come from a quorum of holders that includes the recipient.
        """
        broadcasts = unbundle(unnest("holders", tensors), self._sharing.holders)
        if len(broadcasts) < self._sharing.quorum or recipient.name not in broadcasts:
            raise RefusalError(f"it needs to hear from {self._sharing.quorum} holders, itself among them")
        digest_when_sealed = self.digest
        self.record(step, broadcasts)
        row = self._sharing.holders.index(recipient.name)
        contents = {}
        for sender, broadcast in broadcasts.items():
            box = broadcast["boxes"][row]
            contents[sender] = unseal(box, recipient.sealing_key, digest_when_sealed, step, sender)
        return broadcasts, contents

    def _shapes(self, step: str) -> Shapes:
        """Return the tensors of a broadcast at that step, apart from the signature."""
        boxes = {"boxes": (np.uint8, len(self._sharing.holders), range(SEAL_BYTES, MAX_STATE_BYTES))}
        if step == "begin":
            return {"state": (np.float64, 2), **boxes}
        if step in ("uploads", "proofs"):
            return {
                "digests": (np.uint8, self._cohort_size, KEY_BYTES),
                "coin": (np.uint8, KEY_BYTES),
                **boxes,
            }
        return boxes


def accepted_by_all(broadcasts: Broadcasts) -> Array:
    """Return, for each site, whether every holder accepted what it dealt, and with the same digest."""
    digests = np.array([broadcast["digests"] for broadcast in broadcasts.values()])
    accepted_by_first = digests[0].any(axis=1)
    all_agree = (digests == digests[0]).all(axis=(0, 2))
    accepted: Array = accepted_by_first & all_agree
    return accepted
