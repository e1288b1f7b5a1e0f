"""The coordinator's side: pass messages on, add the uploads, and take the masks off their sum."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from simeon.arrays.layout import Layout
from simeon.errors import ModelError
from simeon.privacy import shamir
from simeon.privacy.compression import packed_size, unpack
from simeon.privacy.identity import SIGNATURE
from simeon.privacy.masked import masks
from simeon.privacy.masked.graph import Graph
from simeon.privacy.masked.masks import ADVERT, BOX_BYTES, BOX_KEY, MASK_KEY, SEED_HASH, commitment
from simeon.privacy.protocol import TRAIN, Session, proposal, with_model
from simeon.privacy.summation import TAIL, Summation
from simeon.transport.channel import Channel
from simeon.transport.payloads import digest, expect
from simeon.types import Array, NamedArrays

Replies = dict[int, NamedArrays]


class Unmasking:
    """One round. Sites are numbered by their place in the cohort."""

    def __init__(
        self, session: Session, post: Channel, cohort: list[str], model: NamedArrays, clip: float
    ) -> None:
        self._session, self._post, self._cohort, self._model = session, post, cohort, model
        self._terms = proposal(cohort, model) | {"clip": clip}
        self._context = session.context(post.round, self._terms, clip)
        self._graph = Graph.of(session.privacy, len(cohort), self._context)
        self._summation = Summation(session, Layout.of(model).dimension, len(cohort), clip, post.round)
        self._rows: dict[int, dict[int, int]] = {}
        """Where, in each site's boxes, that of each neighbour is."""
        self._place = {name: site for site, name in enumerate(cohort)}

    def run(self) -> tuple[Array, float, str | None]:
        adverts = self._advertise()
        dealt = self._deal(adverts)
        uploads = self._upload(dealt)
        words, length = np.zeros(self._summation.length + TAIL, np.uint32), self._summation.length
        for upload in uploads.values():
            words[:-TAIL] += unpack(upload["update"], length, self._summation.bits)
            words[-TAIL:] += upload["tail"]
        secrets = self._recover(adverts, dealt, uploads, self._confirm(uploads))
        known = []
        for site, secret in secrets.items():
            if site in uploads:
                known.append(masks.own_mask(secret, self._context))
            else:  # the survivors added the opposite of its masks
                others = {other: adverts[other]["advert"] for other in self._graph.circle(site, uploads)}
                known += [
                    (-sign, seed) for sign, seed in masks.pair_masks(site, secret, others, self._context)
                ]
        masks.add_masks(words, known, -1)
        survivors = [self._cohort[site] for site in uploads]
        for name in survivors:  # their updates count, whatever they did afterwards
            if name in self._post.rejected:
                self._post.rejected[name] = f"after its update was counted, {self._post.rejected[name]}"
        return self._summation.decode(words, survivors)

    def _ask(
        self,
        kind: str,
        requests: Mapping[int, NamedArrays],
        check: Callable[[int, NamedArrays], Any],
        fields: Any = None,
    ) -> Replies:
        def read(reply: Any) -> NamedArrays:
            check(self._place[reply.sender], reply.tensors)
            tensors: NamedArrays = reply.tensors
            return tensors

        named = {self._cohort[site]: (fields or {}, tensors) for site, tensors in requests.items()}
        return {self._place[name]: reply for name, reply in self._post.ask(kind, named, read).items()}

    def _enough(self, replies: Replies) -> Replies:
        self._post.require(self._graph.quorum, [self._cohort[site] for site in replies], "sites")
        if not self._graph.holds(replies):
            raise self._post.abandoned("too many neighbouring sites dropped out")
        return replies

    def _verify(self, site: int, tensors: NamedArrays, shapes: Any, *context: object) -> None:
        self._session.keys[self._cohort[site]].verified(tensors, shapes, self._context, *context)

    def _passed_on(self, replies: Replies, row: Callable[[int, int], NamedArrays]) -> dict[int, NamedArrays]:
        """For each site, the list of those left, and a `row` from each sender in its circle."""
        flags, requests = np.isin(np.arange(len(self._cohort)), list(replies)), dict[int, NamedArrays]()
        for site in replies:
            rows = [row(sender, site) for sender in self._graph.circle(site, replies)]
            requests[site] = {"sites": flags} | {name: np.array([r[name] for r in rows]) for name in rows[0]}
        return requests

    def _advertise(self) -> Replies:
        probe = X25519PrivateKey.generate()

        def check(site: int, tensors: NamedArrays) -> None:
            self._verify(site, tensors, ADVERT, "keys")
            for key in (BOX_KEY, MASK_KEY):  # a degenerate key would stop its neighbours
                masks.agreed(probe, tensors["advert"][key])

        everyone = {site: dict[str, Array]() for site in range(len(self._cohort))}
        return self._enough(
            self._ask("keys", everyone, check, self._terms | {"threshold": self._graph.threshold})
        )

    def _deal(self, adverts: Replies) -> Replies:
        self._rows = {
            site: {other: i for i, other in enumerate(self._graph.circle(site, adverts))} for site in adverts
        }

        def check(site: int, tensors: NamedArrays) -> None:
            count = len(self._rows[site])
            expect(tensors, {"boxes": (np.uint8, count, BOX_BYTES), "hashes": (np.uint8, count, 2, 32)})

        return self._enough(
            self._ask("shares", self._passed_on(adverts, lambda sender, _: adverts[sender]), check)
        )

    def _upload(self, dealt: Replies) -> Replies:
        summation, sites = self._summation, digest(list(dealt))
        size = packed_size(summation.length, summation.bits)

        def check(site: int, tensors: NamedArrays) -> None:
            expect(tensors, {"update": (np.uint8, size), "tail": (np.uint32, TAIL), **SIGNATURE})
            self._verify(site, {"signature": tensors["signature"]}, {}, "masked", sites)

        boxes = self._passed_on(
            dealt, lambda sender, site: {k: v[self._rows[sender][site]] for k, v in dealt[sender].items()}
        )
        return self._enough(
            self._ask(TRAIN, {site: with_model(self._model, own) for site, own in boxes.items()}, check)
        )

    def _confirm(self, uploads: Replies) -> Replies:
        receipts = self._passed_on(uploads, lambda sender, _: {"signature": uploads[sender]["signature"]})
        survivors = digest(list(uploads))
        signed = self._ask(
            "confirm", receipts, lambda site, tensors: self._verify(site, tensors, {}, "survivors", survivors)
        )
        self._post.require(self._graph.quorum, [self._cohort[site] for site in signed], "sites")
        return signed

    def _recover(
        self, adverts: Replies, dealt: Replies, uploads: Replies, signed: Replies
    ) -> dict[int, bytes]:
        """Each survivor's seed, and the mask key of each site that dropped out after dealing."""
        signers = list(signed)[: self._graph.quorum]
        proof = {
            "signers": np.array(signers, np.int32),
            "signature": np.array([signed[s]["signature"] for s in signers]),
        }
        shares: dict[int, dict[int, int]] = {site: {} for site in dealt}
        accused: dict[int, int] = {}

        def check(site: int, tensors: NamedArrays) -> None:
            circle = self._graph.circle(site, dealt)
            for dealer, share in zip(
                circle, expect(tensors, {"shares": (np.uint8, len(circle), 32)})["shares"], strict=True
            ):
                promised = dealt[dealer]["hashes"][self._rows[dealer][site], int(dealer in uploads)]
                if commitment(share.tobytes()) == promised.tobytes():
                    shares[dealer][site + 1] = int.from_bytes(share.tobytes(), "little")
                elif share.any():
                    raise ModelError("it sent a share that is not the one that it was dealt")
                else:
                    accused.setdefault(dealer, site)

        self._ask("unmask", dict.fromkeys(signed, proof), check)
        for dealer, accuser in accused.items():
            self._post.rejected.setdefault(
                self._cohort[dealer], f"{self._cohort[accuser]!r:.80} says that it dealt a bad share"
            )
        return {
            site: self._secret(site, own, adverts[site]["advert"], site in uploads)
            for site, own in shares.items()
        }

    def _secret(self, site: int, shares: dict[int, int], advert: Array, survived: bool) -> bytes:
        name, threshold = self._cohort[site], self._graph.threshold
        self._post.require(threshold, list(map(str, shares)), f"shares of the secret of {name!r:.80}")
        secret = masks.as_bytes(shamir.combine(dict(list(shares.items())[:threshold])))
        found, promised = (
            (commitment(secret), SEED_HASH) if survived else (masks.public_key(secret), MASK_KEY)
        )
        if found != advert[promised].tobytes():
            self._post.rejected[name] = "its shares do not give the secret that it promised"
            raise self._post.abandoned(f"the mask of {name!r:.80} cannot be taken off")
        return secret
