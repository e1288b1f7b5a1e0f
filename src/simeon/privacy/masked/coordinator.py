"""The coordinator's side: relay messages, add the uploads, and take the masks off their sum."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from simeon.errors import InvalidMessage
from simeon.privacy import shamir
from simeon.privacy.compression import packed_size, unpack
from simeon.privacy.identity import KEY_BYTES, SIGNATURE, PublicIdentity
from simeon.privacy.masked import masks
from simeon.privacy.masked.graph import Graph
from simeon.privacy.masked.masks import ADVERT, BOX_BYTES, BOX_KEY, MASK_KEY, SEED_HASH, commitment
from simeon.privacy.protocol import TRAIN, Session
from simeon.privacy.steps import propose_terms, with_model
from simeon.privacy.summation import TAIL, DecodedSum, Summation
from simeon.transport.channel import Channel
from simeon.transport.messages import Message
from simeon.transport.payloads import digest, expect
from simeon.types import Array, NamedArrays

BySite = dict[int, NamedArrays]
"""The tensors of each site's request or reply."""


class MaskedRound:
    """One round at the coordinator. Sites are numbered by their index in the cohort."""

    def __init__(
        self,
        session: Session,
        channel: Channel,
        cohort: list[str],
        model: NamedArrays,
        dimension: int,
        clip: float,
    ) -> None:
        self._session = session
        self._channel = channel
        self._cohort = cohort
        self._model = model
        self._terms = propose_terms(cohort, model) | {"clip": clip}
        self._context = session.context(channel.round, self._terms, clip)
        self._graph = Graph.of(session.privacy, len(cohort), self._context)
        self._summation = Summation(session, dimension, len(cohort), clip, channel.round)
        self._index_of = {name: site for site, name in enumerate(cohort)}
        # For each dealer, the row of its boxes and hashes that is meant for each neighbour.
        self._row_for: dict[int, dict[int, int]] = {}

    def run(self) -> DecodedSum:
        """Take the sites through their five steps. Raises a QuorumError if the sum cannot be unmasked."""
        adverts = self._ask_for_keys()
        dealings = self._ask_for_shares(adverts)
        uploads = self._ask_for_uploads(dealings)
        words = self._add_uploads(uploads)
        confirmations = self._ask_for_confirmations(uploads)
        shares = self._ask_to_unmask(dealings, uploads, confirmations)
        masks.subtract_masks(words, self._masks_in_sum(adverts, uploads, shares))

        survivors = [self._cohort[site] for site in uploads]
        rejected = self._channel.rejected
        for name in survivors:  # their updates count, whatever they did afterwards
            if name in rejected:
                rejected[name] = f"after its update was counted, {rejected[name]}"
        return self._summation.decode(words, survivors)

    def _ask_for_keys(self) -> BySite:
        """Return each site's signed advert."""
        probe_key = X25519PrivateKey.generate()

        def check(site: int, tensors: NamedArrays) -> None:
            self._identity_of(site).verify(tensors, ADVERT, self._context, "keys")
            for key in (BOX_KEY, MASK_KEY):  # a degenerate key would stop its neighbours
                masks.agree_on_key(probe_key, tensors["advert"][key])

        requests: BySite = {site: {} for site in range(len(self._cohort))}
        adverts = self._ask("keys", requests, check, self._terms | {"threshold": self._graph.threshold})
        self._require_connected_quorum(adverts)
        return adverts

    def _ask_for_shares(self, adverts: BySite) -> BySite:
        """Relay the adverts, and return each site's boxes of shares, with the shares' hashes."""
        for site in adverts:
            neighbourhood = self._graph.neighbourhood(site, adverts)
            self._row_for[site] = {neighbour: row for row, neighbour in enumerate(neighbourhood)}

        def check(site: int, tensors: NamedArrays) -> None:
            count = len(self._row_for[site])
            expect(
                tensors, {"boxes": (np.uint8, count, BOX_BYTES), "hashes": (np.uint8, count, 2, KEY_BYTES)}
            )

        requests = self._relay(adverts, lambda sender, _: adverts[sender])
        dealings = self._ask("shares", requests, check)
        self._require_connected_quorum(dealings)
        return dealings

    def _ask_for_uploads(self, dealings: BySite) -> BySite:
        """Relay the boxes with the model, and return each site's masked update."""
        dealers_digest = digest(list(dealings))
        size = packed_size(self._summation.length, self._summation.bits)

        def box_for(dealer: int, recipient: int) -> NamedArrays:
            row = self._row_for[dealer][recipient]
            return {name: array[row] for name, array in dealings[dealer].items()}

        def check(site: int, tensors: NamedArrays) -> None:
            expect(tensors, {"update": (np.uint8, size), "tail": (np.uint32, TAIL), **SIGNATURE})
            self._identity_of(site).verify_receipt(
                tensors["signature"], self._context, "masked", dealers_digest
            )

        boxes = self._relay(dealings, box_for)
        requests = {site: with_model(self._model, tensors) for site, tensors in boxes.items()}
        uploads = self._ask(TRAIN, requests, check)
        self._require_connected_quorum(uploads)
        return uploads

    def _add_uploads(self, uploads: BySite) -> Array:
        """Return the sum of the masked words, modulo 2^32."""
        length = self._summation.length
        words = np.zeros(length + TAIL, np.uint32)
        for upload in uploads.values():
            words[:-TAIL] += unpack(upload["update"], length, self._summation.bits)
            words[-TAIL:] += upload["tail"]
        return words

    def _ask_for_confirmations(self, uploads: BySite) -> BySite:
        """Relay the uploads' signatures, and return each site's signature on the list of survivors."""
        survivors_digest = digest(list(uploads))

        def check(site: int, tensors: NamedArrays) -> None:
            self._identity_of(site).verify(tensors, {}, self._context, "survivors", survivors_digest)

        requests = self._relay(uploads, lambda sender, _: {"signature": uploads[sender]["signature"]})
        confirmations = self._ask("confirm", requests, check)
        self._channel.require(self._graph.quorum, confirmations, "sites")
        return confirmations

    def _ask_to_unmask(
        self, dealings: BySite, uploads: BySite, confirmations: BySite
    ) -> dict[int, dict[int, int]]:
        """Return, for each dealer, shares of its seed if it survived and otherwise of its mask key."""
        signers = list(confirmations)[: self._graph.quorum]
        proof = {
            "signers": np.array(signers, np.int32),
            "signature": np.array([confirmations[site]["signature"] for site in signers]),
        }
        shares: dict[int, dict[int, int]] = {dealer: {} for dealer in dealings}
        accuser_of: dict[int, int] = {}

        def take_shares(site: int, tensors: NamedArrays) -> None:
            dealers = self._graph.neighbourhood(site, dealings)
            expect(tensors, {"shares": (np.uint8, len(dealers), KEY_BYTES)})
            for dealer, share in zip(dealers, tensors["shares"], strict=True):
                hashes = dealings[dealer]["hashes"][self._row_for[dealer][site]]
                promised = hashes[masks.share_to_reveal(survived=dealer in uploads)]
                if commitment(share.tobytes()) == promised.tobytes():
                    shares[dealer][masks.share_point(site)] = masks.bytes_to_element(share.tobytes())
                elif share.any():
                    raise InvalidMessage("it sent a share that is not the one that it was dealt")
                else:  # zeros say that the dealer's box was bad
                    accuser_of.setdefault(dealer, site)

        self._ask("unmask", dict.fromkeys(confirmations, proof), take_shares)
        for dealer, accuser in accuser_of.items():
            accusation = f"{self._cohort[accuser]!r:.80} says that it dealt a bad share"
            self._channel.rejected.setdefault(self._cohort[dealer], accusation)
        return shares

    def _masks_in_sum(
        self, adverts: BySite, uploads: BySite, shares: Mapping[int, dict[int, int]]
    ) -> list[masks.Mask]:
        """Return the masks that do not cancel: survivors' own, and theirs with sites that dropped out."""
        remaining = []
        for site, site_shares in shares.items():
            survived = site in uploads
            secret = self._recover_secret(site, site_shares, adverts[site]["advert"], survived)
            if survived:
                remaining.append(masks.self_mask(secret, self._context))
                continue
            neighbours = self._graph.neighbourhood(site, uploads)
            neighbours_adverts = {neighbour: adverts[neighbour]["advert"] for neighbour in neighbours}
            # The survivors added the opposite of its masks.
            for mask in masks.pair_masks(site, secret, neighbours_adverts, self._context):
                remaining.append(mask.opposite())
        return remaining

    def _recover_secret(self, site: int, shares: dict[int, int], advert: Array, survived: bool) -> bytes:
        """Return a survivor's seed, or the mask key of a site that dropped out after dealing."""
        name = self._cohort[site]
        threshold = self._graph.threshold
        self._channel.require(threshold, shares, f"shares of the secret of {name!r:.80}")
        enough_shares = dict(list(shares.items())[:threshold])
        secret = masks.element_to_bytes(shamir.combine(enough_shares))
        if survived:
            as_promised = commitment(secret) == advert[SEED_HASH].tobytes()
        else:
            as_promised = masks.public_key(secret) == advert[MASK_KEY].tobytes()
        if not as_promised:
            self._channel.rejected[name] = "its shares do not give the secret that it promised"
            raise self._channel.abandoned(f"the mask of {name!r:.80} cannot be taken off")
        return secret

    def _ask(
        self,
        kind: str,
        requests: Mapping[int, NamedArrays],
        check: Callable[[int, NamedArrays], None],
        fields: Mapping[str, Any] | None = None,
    ) -> BySite:
        """Send each site its tensors, and return the replies for which `check` raises no InvalidMessage."""

        def read(reply: Message) -> NamedArrays:
            check(self._index_of[reply.sender], reply.tensors)
            return reply.tensors

        requests_by_name = {self._cohort[site]: (fields or {}, tensors) for site, tensors in requests.items()}
        replies = self._channel.ask(kind, requests_by_name, read)
        return {self._index_of[name]: tensors for name, tensors in replies.items()}

    def _relay(self, replies: BySite, row_of: Callable[[int, int], NamedArrays]) -> BySite:
        """Return a request for each site that replied.

        It flags the sites that are left, and stacks `row_of(sender, recipient)` over the neighbourhood.
        """
        remaining = np.isin(np.arange(len(self._cohort)), list(replies))
        requests: BySite = {}
        for recipient in replies:
            rows = [row_of(sender, recipient) for sender in self._graph.neighbourhood(recipient, replies)]
            stacked = {name: np.array([row[name] for row in rows]) for name in rows[0]}
            requests[recipient] = {"sites": remaining} | stacked
        return requests

    def _require_connected_quorum(self, replies: BySite) -> None:
        self._channel.require(self._graph.quorum, replies, "sites")
        if not self._graph.is_safe(replies):
            raise self._channel.abandoned("too many neighbouring sites dropped out")

    def _identity_of(self, site: int) -> PublicIdentity:
        return self._session.keys[self._cohort[site]]
