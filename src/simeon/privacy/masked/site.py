"""A site's five steps. It checks everything that the coordinator tells it."""

import secrets
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from simeon.errors import RefusalError
from simeon.privacy import shamir
from simeon.privacy.compression import pack
from simeon.privacy.identity import Identity
from simeon.privacy.masked import masks
from simeon.privacy.masked.graph import Graph
from simeon.privacy.masked.masks import ADVERT, BOX_BYTES, BOX_KEY, as_bytes, commitment
from simeon.privacy.protocol import TRAIN, Session, Train, agreed_model, forget, trained_for_a_sum
from simeon.privacy.summation import TAIL, Summation, asked_clip
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import (
    Shapes,
    bytes_to_array,
    digest,
    expect,
    in_order,
    json_to_array,
    rows_to_array,
    stored_json,
)
from simeon.types import Array, NamedArrays


def _nonce(sender: int) -> bytes:
    """A pair's key seals one box each way."""
    return sender.to_bytes(12, "little")


class _Round:
    """What a site has settled so far in a round. Sites are numbered by their place in the cohort."""

    def __init__(self, session: Session, store: Store, name: str) -> None:
        self.session, self.store = session, store
        self.cohort, self.clip, context = stored_json(store, "round/terms")
        self.context, self.place = bytes.fromhex(context), self.cohort.index(name)
        self.graph = Graph.of(session.privacy, len(self.cohort), self.context)
        self.box_secret, self.mask_secret, self.seed = (row.tobytes() for row in store["round/secrets"])

    @property
    def sites(self) -> list[int]:
        """Those who are still in the round."""
        sites: list[int] = np.flatnonzero(self.store["round/sites"]).tolist()
        return sites

    @property
    def circle(self) -> list[int]:
        return self.graph.circle(self.place, set(self.sites))

    def narrow(self, tensors: NamedArrays, rows: Shapes) -> None:
        """Take the coordinator's new list of them.

        It comes with a row of each tensor for each in the circle.
        """
        before = self.store["round/sites"]
        flags = expect({k: v for k, v in tensors.items() if k == "sites"}, {"sites": (np.bool_, len(before))})
        self.store["round/sites"] = after = flags["sites"].view(np.uint8) != 0
        if not after[self.place] or (after & ~before).any():
            raise RefusalError("the list of survivors leaves this site out, or brings one back")
        if not self.graph.holds(self.sites):
            raise RefusalError("too few sites are left to hide this one's update")
        count = len(self.circle)
        shapes = {name: (dtype, count, *shape) for name, (dtype, *shape) in rows.items()}
        expect({name: array for name, array in tensors.items() if name != "sites"}, shapes)

    def verify(self, sites: Sequence[int], signatures: Array, step: str, listed: Sequence[int]) -> None:
        context = self.context, step, digest(listed)
        for site, signature in zip(sites, signatures, strict=True):
            self.session.keys[self.cohort[site]].verified({"signature": signature}, {}, *context)

    def by_site(self, name: str) -> dict[int, Array]:
        return dict(zip(self.store[f"round/{name}/sites"].tolist(), self.store[f"round/{name}"], strict=True))

    def keep(self, name: str, rows: dict[int, Array]) -> None:
        self.store[f"round/{name}/sites"] = np.array(list(rows))
        self.store[f"round/{name}"] = np.array(list(rows.values()))


class MaskedSite:
    def __init__(self, session: Session, identity: Identity, train: Train) -> None:
        self._session, self._identity, self._train = session, identity, train
        self.party = in_order(
            {
                "keys": self._keys,
                "shares": self._shares,
                TRAIN: self._upload,
                "confirm": self._confirm,
                "unmask": self._unmask,
            }
        )

    def _keys(self, store: Store, message: Message) -> NamedArrays:
        """Make this round's secrets, and sign their public parts."""
        session, clip = self._session, asked_clip(message.fields)
        cohort, context = session.terms(message, clip)
        own = Graph.of(session.privacy, len(cohort), context).threshold
        if message.fields.get("threshold") != own:
            raise RefusalError(f"the threshold is not the {own} that this site requires")
        session.begin(store, message)
        box, mask, seed = (as_bytes(secrets.randbelow(shamir.PRIME)) for _ in range(3))
        store["round/terms"] = json_to_array([cohort, clip, context.hex()])
        store["round/sites"] = np.ones(len(cohort), bool)
        store["round/secrets"] = rows_to_array([box, mask, seed], 32)
        advert = rows_to_array([masks.public_key(box), masks.public_key(mask), commitment(seed)], 32)
        return self._identity.signed({"advert": advert}, context, "keys")

    def _shares(self, store: Store, message: Message) -> NamedArrays:
        """Share the mask key and the seed among the circle, in a box for each."""
        now, sent = _Round(self._session, store, self._identity.name), message.tensors
        now.narrow(sent, {**ADVERT, "signature": (np.uint8, 64)})
        circle, own, keys = now.circle, X25519PrivateKey.from_private_bytes(now.box_secret), {}
        for site, advert, signature in zip(circle, sent["advert"], sent["signature"], strict=True):
            signed = {"advert": advert, "signature": signature}
            self._session.keys[now.cohort[site]].verified(signed, ADVERT, now.context, "keys")
            keys[site] = bytes_to_array(
                masks.agreed(own, advert[BOX_KEY], now.context, "box", sorted((now.place, site)))
            )
        now.keep("adverts", dict(zip(circle, sent["advert"], strict=True)))
        now.keep("box keys", keys)
        dealt = [
            shamir.split(int.from_bytes(secret, "little"), now.graph.threshold, [site + 1 for site in circle])
            for secret in (now.mask_secret, now.seed)
        ]
        pairs = [[as_bytes(shares[site + 1]) for shares in dealt] for site in circle]
        boxes = [
            AESGCM(keys[site].tobytes()).encrypt(_nonce(now.place), b"".join(pair), None)
            for site, pair in zip(circle, pairs, strict=True)
        ]
        hashes = rows_to_array((commitment(share) for pair in pairs for share in pair), 32).reshape(-1, 2, 32)
        return {"boxes": rows_to_array(boxes, BOX_BYTES), "hashes": hashes}

    def _upload(self, store: Store, message: Message) -> NamedArrays | None:
        """Train, and send the update under a mask of its own and one for each neighbour."""
        now, (trained, sent) = _Round(self._session, store, self._identity.name), agreed_model(store, message)
        now.narrow(sent, {"boxes": (np.uint8, BOX_BYTES), "hashes": (np.uint8, 2, 32)})
        circle, keys, held = now.circle, now.by_site("box keys"), {}
        for site, box, hashes in zip(circle, sent["boxes"], sent["hashes"], strict=True):
            try:
                pair = rows_to_array(
                    [AESGCM(keys[site].tobytes()).decrypt(_nonce(site), box.tobytes(), None)], 32
                )
            except InvalidTag:
                pair = np.zeros((2, 32), np.uint8)
            sound = [commitment(share.tobytes()) for share in pair] == [row.tobytes() for row in hashes]
            held[site] = pair * np.uint8(sound)  # zeros tell the coordinator that the box was bad
        now.keep("held", held)
        done = trained_for_a_sum(self._train, store, trained)
        if done is None:
            return None
        summation = Summation(self._session, len(done.update), len(now.cohort), now.clip, message.round)
        words, adverts = summation.encode(done, self._identity.name), now.by_site("adverts")
        pairs = masks.pair_masks(
            now.place, now.mask_secret, {site: adverts[site] for site in circle}, now.context
        )
        masks.add_masks(words, [masks.own_mask(now.seed, now.context), *pairs])
        store["round/masked with"] = np.array(now.sites)
        receipt = self._identity.signed({}, now.context, "masked", digest(now.sites))
        return {"update": pack(words[:-TAIL], summation.bits), "tail": words[-TAIL:], **receipt}

    def _confirm(self, store: Store, message: Message) -> NamedArrays:
        """Sign the list of survivors, if each one nearby has sworn that it masked with the same sites."""
        now = _Round(self._session, store, self._identity.name)
        now.narrow(message.tensors, {"signature": (np.uint8, 64)})
        now.verify(now.circle, message.tensors["signature"], "masked", store["round/masked with"].tolist())
        return self._identity.signed({}, now.context, "survivors", digest(now.sites))

    def _unmask(self, store: Store, message: Message) -> NamedArrays:
        """Once a quorum has signed that list: shares of survivors' seeds, and of the others' mask keys."""
        now = _Round(self._session, store, self._identity.name)
        quorum, survivors = now.graph.quorum, now.sites
        sent = expect(message.tensors, {"signers": (np.int32, quorum), "signature": (np.uint8, quorum, 64)})
        if len(set(signers := sent["signers"].tolist()) & set(survivors)) < quorum:
            raise RefusalError("too few of the survivors have signed their list")
        now.verify(signers, sent["signature"], "survivors", survivors)
        alive = store["round/sites"]
        shares = np.array([pair[int(alive[site])] for site, pair in now.by_site("held").items()])
        forget(store)
        return {"shares": shares}
