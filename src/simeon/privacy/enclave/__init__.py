"""The `enclave` mode: each site checks an attestation, and seals its update to the attested key."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import TypeAdapter, ValidationError

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.arrays.screening import Unusable
from simeon.errors import ModelError, RefusalError
from simeon.limits import MAX_HEADER_BYTES, MAX_VALUES
from simeon.privacy.enclave.aggregation import aggregate_hidden
from simeon.privacy.enclave.payload import Payload
from simeon.privacy.enclave.platform import Platform
from simeon.privacy.enclave.snp import REPORT_BYTES, AttestationError, Evidence, Policy, Tcb, verify
from simeon.privacy.identity import SIGNATURE, Identity, seal, unseal
from simeon.privacy.protocol import (
    TRAIN,
    AggregationProtocol,
    Train,
    agreed_model,
    asked_count,
    forget,
    proposal,
    result_of_update,
    trained_for_a_sum,
    with_model,
)
from simeon.privacy.rounding import usable
from simeon.privacy.settings import ENCLAVE
from simeon.transport.channel import Channel
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import (
    Shapes,
    bundle,
    bytes_to_array,
    digest,
    expect,
    in_order,
    json_to_array,
    stored_json,
    unbundle,
)
from simeon.types import Array, NamedArrays

__all__ = ["AttestationError", "Enclave", "Evidence", "Platform", "Policy", "Tcb", "verify"]
_CERTIFICATE = (np.uint8, range(1 << 14))
_EVIDENCE = {
    "report": (np.uint8, REPORT_BYTES),
    "vcek": _CERTIFICATE,
    "ask": _CERTIFICATE,
    "ark": _CERTIFICATE,
    "key": (np.uint8, 32),
}
_FAULTS = TypeAdapter(dict[str, str])


def _report_data(key: Array, nonces: Array, context: bytes) -> bytes:
    return hashlib.sha512(b"simeon enclave" + key.tobytes() + digest({"nonces": nonces}) + context).digest()


class Enclave(AggregationProtocol):
    site_steps = ("nonce", TRAIN)
    helper_steps = ("attest", "aggregate")

    def site(self, identity: Identity | None, train: Train) -> Party:
        session, platform = self.session, self.session.platform or Platform()
        assert identity is not None

        def nonce(store: Store, message: Message) -> NamedArrays:
            cohort, context = session.terms(message)
            session.begin(store, message)
            store["round/terms"] = json_to_array([cohort, context.hex()])
            store["round/nonce"] = bytes_to_array(secrets.token_bytes(32))
            return {"nonce": store["round/nonce"]}

        def upload(store: Store, message: Message) -> NamedArrays | None:
            (cohort, text), (trained, sent) = stored_json(store, "round/terms"), agreed_model(store, message)
            expect(sent, {**_EVIDENCE, "nonces": (np.uint8, len(cohort), 32)})
            if (sent["nonces"][cohort.index(identity.name)] != store["round/nonce"]).any():
                raise AttestationError("the evidence is not fresh: it lacks this site's nonce")
            evidence = Evidence(*(sent[name].tobytes() for name in ("report", "vcek", "ask", "ark")))
            context = bytes.fromhex(text)
            platform.verify(evidence, _report_data(sent["key"], sent["nonces"], context))
            done = trained_for_a_sum(train, store, trained)
            if done is None:
                return None
            payload = Payload(len(done.update), session.privacy.bits, message.round)
            key = X25519PublicKey.from_public_bytes(sent["key"].tobytes())
            box = seal(payload.write(usable(done.update)), key, context, identity.name)
            return identity.signed({"box": box}, context, "sealed")  # sealing does not say who sealed

        return in_order({"nonce": nonce, TRAIN: upload})

    def helper(self, identity: Identity) -> Party:
        session, platform = self.session, self.session.platform or Platform()
        # The one thing that no store holds: a host that restores an old disk must not get a second release.
        keys: dict[str, X25519PrivateKey] = {}

        def attest(store: Store, message: Message) -> NamedArrays:
            cohort, context = session.terms(message)
            nonces = expect(message.tensors, {"nonces": (np.uint8, len(cohort), 32)})["nonces"]
            session.begin(store, message)
            keys.clear()
            keys[context.hex()] = X25519PrivateKey.generate()
            store["round/terms"] = json_to_array([cohort, context.hex()])
            public = bytes_to_array(keys[context.hex()].public_key().public_bytes_raw())
            evidence = platform.attest(_report_data(public, nonces, context))
            return {name: bytes_to_array(part) for name, part in asdict(evidence).items()} | {"key": public}

        def aggregate(store: Store, message: Message) -> NamedArrays:
            cohort, text = stored_json(store, "round/terms")
            if (key := keys.pop(text, None)) is None:
                raise RefusalError("the enclave no longer has this round's key")
            largest = max((array.size for array in message.tensors.values()), default=0)
            dimension = asked_count(message, "dimension", min(4 * largest, MAX_VALUES))
            payload = Payload(dimension, session.privacy.bits, message.round)
            context = bytes.fromhex(text)
            updates = dict[str, Any]()
            for site, sent in unbundle(message.tensors, cohort).items():
                try:
                    session.keys[site].verified(sent, payload.shapes, context, "sealed")
                    updates[site] = payload.read(unseal(sent["box"], key, context, site))
                except ModelError as error:
                    updates[site] = Unusable(str(error))
            result = aggregate_hidden(session, store, updates, len(cohort), message.round)
            forget(store)
            return {"update": result.value, "faults": json_to_array(result.rejected)}

        return in_order({"attest": attest, "aggregate": aggregate})

    def collect(
        self, post: Channel, cohort: Sequence[str], model: NamedArrays, aggregator: Aggregator, store: Store
    ) -> Result:
        privacy, terms, dimension = self.session.privacy, proposal(cohort, model), Layout.of(model).dimension

        def ask(
            kind: str, parties: Any, least: int, shapes: Shapes, fields: Any, tensors: NamedArrays
        ) -> dict[str, NamedArrays]:
            replies = post.ask(
                kind, dict.fromkeys(parties, (fields, tensors)), lambda reply: expect(reply.tensors, shapes)
            )
            post.require(least, replies, "sites" if least > 1 else "enclave")
            return replies

        quorum, blank = privacy.quorum(len(cohort)), {"nonce": np.zeros(32, np.uint8)}
        fresh = ask("nonce", cohort, quorum, {"nonce": (np.uint8, 32)}, terms, {})
        nonces = {"nonces": np.array([fresh.get(site, blank)["nonce"] for site in cohort])}
        evidence = ask("attest", [ENCLAVE], 1, _EVIDENCE, terms, nonces)[ENCLAVE]
        shapes = {**Payload(dimension, privacy.bits, post.round).shapes, **SIGNATURE}
        sealed = ask(TRAIN, fresh, quorum, shapes, {}, with_model(model, {**evidence, **nonces}))
        shapes = {"update": (np.float32, dimension), "faults": (np.uint8, range(MAX_HEADER_BYTES))}
        boxes = bundle(sealed, cohort)
        release = ask("aggregate", [ENCLAVE], 1, shapes, {"dimension": dimension}, boxes)[ENCLAVE]
        try:
            faults = _FAULTS.validate_json(release["faults"].tobytes())
        except ValidationError:
            raise post.abandoned("the enclave's release is malformed") from None
        return result_of_update(model, release["update"], faults | post.rejected, store)
