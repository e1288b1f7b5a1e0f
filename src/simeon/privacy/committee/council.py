"""How holders talk through the coordinator: signed, sealed, and bound to all that came before."""

from collections.abc import Mapping

import numpy as np

from simeon.errors import ModelError, RefusalError
from simeon.limits import MAX_STATE_BYTES
from simeon.privacy.committee.sharing import Sharing
from simeon.privacy.identity import SEAL_BYTES, Identity, seal, unseal
from simeon.privacy.protocol import Session
from simeon.storage import unnest
from simeon.transport.payloads import Shapes, digest, unbundle
from simeon.types import Array, NamedArrays

_NOTHING: Mapping[str, bytes] = {}


def speech(step: str, holders: int, sites: int) -> Shapes:
    """What a holder says at each step, for all to see; and a box for each holder."""
    votes = {"digests": (np.uint8, sites, 32), "coin": (np.uint8, 32)}
    said: dict[str, Shapes] = {"begin": {"state": (np.float64, 2)}, "uploads": votes, "proofs": votes}
    return {**said.get(step, {}), "boxes": (np.uint8, holders, range(SEAL_BYTES, MAX_STATE_BYTES))}


class Council:
    """One round's transcript.

    Holders who were shown different things cannot verify each other from then on.
    """

    def __init__(self, session: Session, sites: int, transcript: bytes) -> None:
        self._session = session
        self._sites = sites
        self.sharing = Sharing(session)
        self.transcript = transcript

    def say(
        self, holder: Identity, step: str, public: NamedArrays, secrets: Mapping[str, bytes] = _NOTHING
    ) -> NamedArrays:
        keys, purpose = self._session.keys, (self.transcript, step, holder.name)
        boxes = np.array(
            [seal(secrets.get(name, b""), keys[name].sealing, *purpose) for name in self.sharing.names]
        )
        return holder.signed({**public, "boxes": boxes}, self.transcript, step)

    def verified(self, name: str, step: str, said: NamedArrays) -> bytes:
        shapes = speech(step, len(self.sharing.names), self._sites)
        return self._session.keys[name].verified(said, shapes, self.transcript, step)

    def record(self, step: str, said: Mapping[str, NamedArrays]) -> None:
        self.transcript = digest(
            self.transcript, *(self.verified(name, step, own) for name, own in said.items())
        )

    def hear(
        self, holder: Identity, step: str, tensors: NamedArrays
    ) -> tuple[dict[str, NamedArrays], dict[str, bytes]]:
        """What a quorum of holders said at that step, and what they sealed for this one."""
        said: dict[str, NamedArrays] = dict(unbundle(unnest("holders", tensors), self.sharing.names))
        if len(said) < self.sharing.quorum or holder.name not in said:
            raise RefusalError(f"it needs to hear from {self.sharing.quorum} holders, itself among them")
        before, box = self.transcript, self.sharing.points[holder.name] - 1
        self.record(step, said)
        return said, {
            name: unseal(own["boxes"][box], holder.sealing, before, step, name) for name, own in said.items()
        }


def unanimous(said: Mapping[str, NamedArrays]) -> Array:
    """For each site: did every holder accept it, with the same digest?"""
    digests = np.array([own["digests"] for own in said.values()])
    agreed: Array = digests[0].any(1) & (digests == digests[0]).all((0, 2))
    return agreed


def words(content: bytes, count: int) -> Array:
    if len(content) != 8 * count:
        raise ModelError("a holder's shares have the wrong length")
    return np.frombuffer(content, "<u8")
