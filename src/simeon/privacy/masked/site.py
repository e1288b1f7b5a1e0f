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
from simeon.privacy.identity import KEY_BYTES, SIGNATURE, SIGNATURE_BYTES, Identity
from simeon.privacy.masked import masks
from simeon.privacy.masked.graph import Graph
from simeon.privacy.masked.masks import ADVERT, BOX_BYTES, BOX_KEY, commitment
from simeon.privacy.protocol import TRAIN, Session, Train, forget_round
from simeon.privacy.steps import in_order, read_clip, split_agreed_model, train_and_blur
from simeon.privacy.summation import TAIL, Summation
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import (
    Shapes,
    bytes_to_array,
    digest,
    expect,
    json_to_array,
    rows_to_array,
    stored_json,
)
from simeon.types import Array, NamedArrays

_NONCE_BYTES = 12


def _new_secret() -> bytes:
    """Return a random key or seed that can be shared in Shamir's field."""
    return masks.element_to_bytes(secrets.randbelow(shamir.PRIME))


def _share_secret(secret: bytes, threshold: int, sites: Sequence[int]) -> list[bytes]:
    """Return a share of the secret for each of the sites."""
    points = [masks.share_point(site) for site in sites]
    shares = shamir.split(masks.bytes_to_element(secret), threshold, points)
    return [masks.element_to_bytes(shares[point]) for point in points]


def _nonce(sender: int) -> bytes:
    """Return the nonce of a sender's boxes. A pair's key seals one box each way, so none is used twice."""
    return sender.to_bytes(_NONCE_BYTES, "little")


def _open_box(box: Array, hashes: Array, key: Array, sender: int) -> Array:
    """Return the two shares in a neighbour's box. If it was bad, zeros tell the coordinator so."""
    no_shares = np.zeros((2, KEY_BYTES), np.uint8)
    try:
        content = AESGCM(key.tobytes()).decrypt(_nonce(sender), box.tobytes(), None)
    except InvalidTag:
        return no_shares
    shares = rows_to_array([content], KEY_BYTES)
    if [commitment(share.tobytes()) for share in shares] != [row.tobytes() for row in hashes]:
        return no_shares
    return shares


class _RoundState:
    """What a site has settled so far in a round. Sites are numbered by their index in the cohort."""

    def __init__(self, session: Session, store: Store, name: str) -> None:
        self._session = session
        self._store = store
        self.cohort, self.clip, context = stored_json(store, "round/terms")
        self.context = bytes.fromhex(context)
        self.index = self.cohort.index(name)
        self.graph = Graph.of(session.privacy, len(self.cohort), self.context)
        self.box_secret, self.mask_secret, self.seed = (row.tobytes() for row in store["round/secrets"])

    @property
    def survivors(self) -> list[int]:
        """The sites that are still in the round."""
        sites: list[int] = np.flatnonzero(self._store["round/sites"]).tolist()
        return sites

    @property
    def neighbourhood(self) -> list[int]:
        """This site and its neighbours, as far as they are still in the round."""
        return self.graph.neighbourhood(self.index, set(self.survivors))

    def accept_survivors(self, tensors: NamedArrays, row_shapes: Shapes) -> None:
        """Check and keep the coordinator's new list of survivors.

        Each other tensor must have a row, as `row_shapes` describes it, for each site in the neighbourhood.
        """
        flags = {name: array for name, array in tensors.items() if name == "sites"}
        rows = {name: array for name, array in tensors.items() if name != "sites"}
        before = self._store["round/sites"]
        expect(flags, {"sites": (np.bool_, len(before))})
        after = flags["sites"].view(np.uint8) != 0
        self._store["round/sites"] = after
        if not after[self.index] or (after & ~before).any():
            raise RefusalError("the list of survivors leaves this site out, or brings one back")
        if not self.graph.is_safe(self.survivors):
            raise RefusalError("too few sites are left to hide this one's update")
        count = len(self.neighbourhood)
        expect(rows, {name: (dtype, count, *shape) for name, (dtype, *shape) in row_shapes.items()})

    def verify_list(self, signers: Sequence[int], signatures: Array, purpose: str, sites: list[int]) -> None:
        """Raise an InvalidMessage unless each of the signers signed that same list of sites."""
        sites_digest = digest(sites)
        for signer, signature in zip(signers, signatures, strict=True):
            identity = self._session.keys[self.cohort[signer]]
            identity.verify_receipt(signature, self.context, purpose, sites_digest)

    def save_by_site(self, name: str, rows: dict[int, Array]) -> None:
        """Keep an array for each of some sites until the end of the round."""
        self._store[f"round/{name}/sites"] = np.array(list(rows))
        self._store[f"round/{name}"] = np.array(list(rows.values()))

    def load_by_site(self, name: str) -> dict[int, Array]:
        """Return what `save_by_site` kept."""
        sites = self._store[f"round/{name}/sites"].tolist()
        return dict(zip(sites, self._store[f"round/{name}"], strict=True))


class MaskedSite:
    """A site's side of the masked mode. `party` takes its steps in order."""

    def __init__(self, session: Session, identity: Identity, train: Train) -> None:
        self._session = session
        self._identity = identity
        self._train = train
        self.party = in_order(
            {
                "keys": self._advertise_keys,
                "shares": self._deal_shares,
                TRAIN: self._upload,
                "confirm": self._confirm,
                "unmask": self._unmask,
            }
        )

    def _advertise_keys(self, store: Store, message: Message) -> NamedArrays:
        """Make this round's secrets, and sign their public parts."""
        clip = read_clip(message)
        cohort, context = self._session.terms(message, clip)
        threshold = Graph.of(self._session.privacy, len(cohort), context).threshold
        if message.fields.get("threshold") != threshold:
            raise RefusalError(f"the threshold is not the {threshold} that this site requires")
        self._session.begin(store, message)
        box_secret = _new_secret()
        mask_secret = _new_secret()
        seed = _new_secret()
        store["round/terms"] = json_to_array([cohort, clip, context.hex()])
        store["round/sites"] = np.ones(len(cohort), bool)
        store["round/secrets"] = rows_to_array([box_secret, mask_secret, seed], KEY_BYTES)
        public_parts = [masks.public_key(box_secret), masks.public_key(mask_secret), commitment(seed)]
        return self._identity.sign({"advert": rows_to_array(public_parts, KEY_BYTES)}, context, "keys")

    def _deal_shares(self, store: Store, message: Message) -> NamedArrays:
        """Share the mask key and the seed among the neighbourhood, in a box for each site."""
        state = _RoundState(self._session, store, self._identity.name)
        state.accept_survivors(message.tensors, {**ADVERT, **SIGNATURE})
        neighbourhood = state.neighbourhood
        adverts = dict(zip(neighbourhood, message.tensors["advert"], strict=True))
        private_key = X25519PrivateKey.from_private_bytes(state.box_secret)
        box_keys = {}
        for (site, advert), signature in zip(adverts.items(), message.tensors["signature"], strict=True):
            identity = self._session.keys[state.cohort[site]]
            identity.verify({"advert": advert, "signature": signature}, ADVERT, state.context, "keys")
            pair = sorted((state.index, site))
            key = masks.agree_on_key(private_key, advert[BOX_KEY], state.context, "box", pair)
            box_keys[site] = bytes_to_array(key)
        state.save_by_site("adverts", adverts)
        state.save_by_site("box keys", box_keys)

        key_shares = _share_secret(state.mask_secret, state.graph.threshold, neighbourhood)
        seed_shares = _share_secret(state.seed, state.graph.threshold, neighbourhood)
        boxes = []
        hashes = []
        for site, key_share, seed_share in zip(neighbourhood, key_shares, seed_shares, strict=True):
            cipher = AESGCM(box_keys[site].tobytes())
            boxes.append(cipher.encrypt(_nonce(state.index), key_share + seed_share, None))
            hashes += [commitment(key_share), commitment(seed_share)]
        return {
            "boxes": rows_to_array(boxes, BOX_BYTES),
            "hashes": rows_to_array(hashes, KEY_BYTES).reshape(-1, 2, KEY_BYTES),
        }

    def _upload(self, store: Store, message: Message) -> NamedArrays | None:
        """Train, and send the update under a self mask and one mask for each neighbour."""
        state = _RoundState(self._session, store, self._identity.name)
        request, relayed = split_agreed_model(store, message)
        state.accept_survivors(relayed, {"boxes": (np.uint8, BOX_BYTES), "hashes": (np.uint8, 2, KEY_BYTES)})
        neighbourhood = state.neighbourhood
        box_keys = state.load_by_site("box keys")
        held_shares = {}
        for site, box, hashes in zip(neighbourhood, relayed["boxes"], relayed["hashes"], strict=True):
            held_shares[site] = _open_box(box, hashes, box_keys[site], site)
        state.save_by_site("held", held_shares)

        contribution = train_and_blur(self._train, store, request)
        if contribution is None:
            return None
        dimension = len(contribution.update)
        summation = Summation(self._session, dimension, len(state.cohort), state.clip, message.round)
        words = summation.encode(contribution, self._identity.name)
        all_adverts = state.load_by_site("adverts")
        adverts = {site: all_adverts[site] for site in neighbourhood}
        pair_masks = masks.pair_masks(state.index, state.mask_secret, adverts, state.context)
        masks.add_masks(words, [masks.self_mask(state.seed, state.context), *pair_masks])
        store["round/masked with"] = np.array(state.survivors)
        receipt = self._identity.sign({}, state.context, "masked", digest(state.survivors))
        return {"update": pack(words[:-TAIL], summation.bits), "tail": words[-TAIL:], **receipt}

    def _confirm(self, store: Store, message: Message) -> NamedArrays:
        """Sign the list of survivors, if each one nearby has signed that it masked with the same sites."""
        state = _RoundState(self._session, store, self._identity.name)
        state.accept_survivors(message.tensors, SIGNATURE)
        masked_with = store["round/masked with"].tolist()
        state.verify_list(state.neighbourhood, message.tensors["signature"], "masked", masked_with)
        return self._identity.sign({}, state.context, "survivors", digest(state.survivors))

    def _unmask(self, store: Store, message: Message) -> NamedArrays:
        """Once a quorum has signed that list, reveal shares of survivors' seeds and the others' mask keys."""
        state = _RoundState(self._session, store, self._identity.name)
        quorum = state.graph.quorum
        survivors = state.survivors
        shapes = {"signers": (np.int32, quorum), "signature": (np.uint8, quorum, SIGNATURE_BYTES)}
        proof = expect(message.tensors, shapes)
        signers = proof["signers"].tolist()
        if len(set(signers) & set(survivors)) < quorum:
            raise RefusalError("too few of the survivors have signed their list")
        state.verify_list(signers, proof["signature"], "survivors", survivors)
        survived = store["round/sites"]
        held_shares = state.load_by_site("held")
        shares = np.array([pair[masks.share_to_reveal(survived[site])] for site, pair in held_shares.items()])
        forget_round(store)
        return {"shares": shares}
