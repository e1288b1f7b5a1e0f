"""A made-up chip under a test root, for rehearsals and simulations. It protects nothing.

A real `Platform` refuses its evidence, since that root is not AMD's.
"""

import datetime
import hashlib
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding

from simeon.privacy.enclave import snp
from simeon.privacy.enclave.platform import Platform
from simeon.privacy.enclave.snp import Evidence, Policy, ReportField, Tcb

MEASUREMENT = hashlib.sha384(b"simulated").digest()
POLICY = Policy(measurements=[MEASUREMENT.hex()], minimum_tcb=Tcb(bootloader=1, tee=1, snp=1, microcode=1))
KEYS = {
    "ark": ec.derive_private_key(2, ec.SECP384R1()),
    "ask": ec.derive_private_key(3, ec.SECP384R1()),
    "vcek": ec.derive_private_key(4, ec.SECP384R1()),
}
_CHIP_ID = b"simulated".ljust(64, b".")
_DER_ONE = b"\x02\x01\x01"


def _x509_name(name: str) -> x509.Name:
    return x509.Name.from_rfc4514_string(f"CN=Simeon test {name}")


@cache
def certificate(name: str) -> bytes:
    """Return the DER certificate of "ark", "ask" or "vcek". It is the same bytes in every process."""
    issuer = "ask" if name == "vcek" else "ark"
    builder = x509.CertificateBuilder(
        issuer_name=_x509_name(issuer),
        subject_name=_x509_name(name),
        public_key=KEYS[name].public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(2020, 1, 1),
        not_valid_after=datetime.datetime(2120, 1, 1),
    )
    extensions = {snp.CHIP_EXTENSION: _CHIP_ID} | dict.fromkeys(snp.TCB_EXTENSIONS.values(), _DER_ONE)
    for suffix, value in extensions.items():
        identifier = x509.ObjectIdentifier(f"{snp.AMD_OID}.{suffix}")
        builder = builder.add_extension(x509.UnrecognizedExtension(identifier, value), critical=False)
    return builder.sign(KEYS[issuer], hashes.SHA384(), ecdsa_deterministic=True).public_bytes(Encoding.DER)


def _write_number(report: bytearray, field: slice, number: int) -> None:
    report[field] = number.to_bytes(field.stop - field.start, "little")


def sign_report(report: bytearray) -> Evidence:
    """Write the made-up chip's signature into the report, and return it with its certificates."""
    signature = KEYS["vcek"].sign(bytes(report[ReportField.SIGNED_PART]), ec.ECDSA(hashes.SHA384()))
    r, s = decode_dss_signature(signature)
    _write_number(report, ReportField.SIGNATURE_R, r)
    _write_number(report, ReportField.SIGNATURE_S, s)
    return Evidence(bytes(report), certificate("vcek"), certificate("ask"), certificate("ark"))


def roots() -> dict[str, str]:
    """Return the test root, in the form of `snp.AMD_ROOTS`."""
    return {hashlib.sha256(certificate("ark")).hexdigest(): "Milan"}


class SimulatedPlatform(Platform):
    """Gives the made-up chip's evidence, and trusts it."""

    def attest(self, report_data: bytes) -> Evidence:
        """Return evidence that meets `POLICY`."""
        report = bytearray(snp.REPORT_BYTES)
        _write_number(report, ReportField.VERSION, 2)
        _write_number(report, ReportField.SIGNATURE_ALGORITHM, snp.ECDSA_P384)
        report[ReportField.REPORT_DATA] = report_data
        report[ReportField.MEASUREMENT] = MEASUREMENT
        report[ReportField.REPORTED_TCB] = b"\x01" * 8
        report[ReportField.CHIP_ID] = _CHIP_ID
        return sign_report(report)

    def verify(self, evidence: Evidence, report_data: bytes) -> None:
        """Check evidence against the test root, and by default against `POLICY`."""
        snp.verify(evidence, self.policy or POLICY, report_data, roots=roots())
