"""The enclave's evidence as the tensors of a message, and the data to which its report is bound."""

import hashlib
from dataclasses import asdict, fields

import numpy as np

from simeon.privacy.enclave.snp import REPORT_BYTES, Evidence
from simeon.privacy.identity import KEY_BYTES
from simeon.transport.payloads import Shapes, bytes_to_array, digest
from simeon.types import Array, NamedArrays

NONCE_BYTES = 32
_CERTIFICATE = (np.uint8, range(1 << 14))
ATTESTATION = {
    "report": (np.uint8, REPORT_BYTES),
    "vcek": _CERTIFICATE,
    "ask": _CERTIFICATE,
    "ark": _CERTIFICATE,
    "key": (np.uint8, KEY_BYTES),
}
"""The evidence, and the public key that it vouches for."""


def nonce_shapes(cohort_size: int) -> Shapes:
    """Return the shape of the tensor that holds a nonce for each site of the cohort."""
    return {"nonces": (np.uint8, cohort_size, NONCE_BYTES)}


def report_data(key: Array, nonces: Array, context: bytes) -> bytes:
    """Return the 64 bytes that tie a report to the enclave's key, the sites' nonces and the round."""
    return hashlib.sha512(b"simeon enclave" + key.tobytes() + digest({"nonces": nonces}) + context).digest()


def evidence_to_tensors(evidence: Evidence) -> dict[str, Array]:
    """Return the report and the certificates as tensors."""
    return {name: bytes_to_array(content) for name, content in asdict(evidence).items()}


def evidence_from_tensors(tensors: NamedArrays) -> Evidence:
    """Undo `evidence_to_tensors`. Other tensors are ignored."""
    return Evidence(*(tensors[field.name].tobytes() for field in fields(Evidence)))
