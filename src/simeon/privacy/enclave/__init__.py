"""The `enclave` mode: each site checks an attestation, and seals its update to the attested key."""

from simeon.privacy.enclave.platform import Platform
from simeon.privacy.enclave.protocol import Enclave
from simeon.privacy.enclave.snp import AttestationError, Evidence, Policy, Tcb, verify

__all__ = ["AttestationError", "Enclave", "Evidence", "Platform", "Policy", "Tcb", "verify"]
