"""Verify AMD SEV-SNP evidence: a report, and the certificates that lead from AMD to its chip."""

import datetime
import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.utils import CryptographyDeprecationWarning
from pydantic import Field

from simeon.errors import RefusalError
from simeon.settings import Settings

REPORT_BYTES = 1184
AMD_ROOTS = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": "Milan",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": "Genoa",
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": "Turin",
}
"""The SHA-256 of each root certificate."""
AMD_OID = "1.3.6.1.4.1.3704.1"
"""The prefix of the extensions in a chip's certificate. The suffixes follow."""
CHIP_EXTENSION = "4"
TCB_EXTENSIONS = {"bootloader": "3.1", "tee": "3.2", "snp": "3.3", "microcode": "3.8", "fmc": "3.9"}
ECDSA_P384 = 1
_TCB_OFFSETS = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_TURIN_TCB_OFFSETS = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}
_DEBUG_BIT = 1 << 19
_MIGRATION_BIT = 1 << 18
_SIGNING_KEY_BITS = 0b11100  # all zero for the chip's own key
Version = Annotated[int, Field(ge=0, le=255)]


class ReportField:
    """Where each field of a report lies, after AMD's SEV-SNP firmware ABI. Numbers are little-endian."""

    VERSION = slice(0x00, 0x04)
    GUEST_POLICY = slice(0x08, 0x10)
    VMPL = slice(0x30, 0x34)
    SIGNATURE_ALGORITHM = slice(0x34, 0x38)
    KEY_FLAGS = slice(0x48, 0x4C)
    REPORT_DATA = slice(0x50, 0x90)
    MEASUREMENT = slice(0x90, 0xC0)
    REPORTED_TCB = slice(0x180, 0x188)
    CHIP_ID = slice(0x1A0, 0x1E0)
    SIGNED_PART = slice(0x00, 0x2A0)
    SIGNATURE_R = slice(0x2A0, 0x2E8)
    SIGNATURE_S = slice(0x2E8, 0x330)


class AttestationError(RefusalError):
    """Evidence that does not show a trusted enclave."""


class Tcb(Settings):
    """The security versions of a platform's firmware: its trusted computing base. Only Turin has `fmc`."""

    bootloader: Version
    tee: Version
    snp: Version
    microcode: Version
    fmc: Version = 0


class Policy(Settings):
    """What a site demands of an enclave. Debugging and migration agents are always refused.

    Args:
        measurements: The launch measurements of the images that the site trusts, in hexadecimal.
        minimum_tcb: The oldest firmware that it accepts.
        vmpl: The privilege level that the report must come from.
    """

    measurements: list[Annotated[str, Field(pattern="^[0-9a-fA-F]{96}$")]] = Field(min_length=1)
    minimum_tcb: Tcb
    vmpl: int = Field(0, ge=0, le=3)


@dataclass(frozen=True)
class Evidence:
    """An enclave's report, and the DER certificates that vouch for it.

    Args:
        report: The report that the chip signed.
        vcek: The certificate of the chip's key.
        ask: The certificate of AMD's signing key, which issued `vcek`.
        ark: AMD's root certificate, which issued `ask`.
    """

    report: bytes
    vcek: bytes
    ask: bytes
    ark: bytes


def verify(
    evidence: Evidence,
    policy: Policy,
    report_data: bytes,
    *,
    revoked: Sequence[x509.CertificateRevocationList] = (),
    clock: Callable[[], datetime.datetime] = lambda: datetime.datetime.now(datetime.UTC),
    roots: Mapping[str, str] = AMD_ROOTS,
) -> None:
    """Check that the evidence comes from a genuine chip, meets the policy, and holds that data.

    Args:
        evidence: The report and its certificates.
        policy: What the enclave must be running, and on what firmware.
        report_data: The 64 bytes that the report must hold.
        revoked: AMD's revocation lists. If any are given, one must be for this kind of chip.
        clock: Returns the time at which the certificates must be valid.
        roots: The SHA-256 of each trusted root certificate, with the name of its kind of chip.

    Raises:
        AttestationError: If any check fails. The message says which.
    """
    report = evidence.report
    product = roots.get(hashlib.sha256(evidence.ark).hexdigest())
    if product is None:
        raise AttestationError("the evidence's root certificate is not AMD's")
    if len(report) != REPORT_BYTES or not 2 <= _number(report, ReportField.VERSION) <= 5:
        raise AttestationError("the evidence has no SEV-SNP report of version 2 to 5")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CryptographyDeprecationWarning)  # AMD gives every VCEK the serial 0
        chip_key, extensions = _check_chain(evidence, revoked, clock())
    _check_signature(report, chip_key)
    _check_platform(report, extensions, product, policy)
    _check_guest(report, policy, report_data)


def _number(report: bytes, field: slice) -> int:
    return int.from_bytes(report[field], "little")


def _check_chain(
    evidence: Evidence, revoked: Sequence[x509.CertificateRevocationList], now: datetime.datetime
) -> tuple[ec.EllipticCurvePublicKey, dict[str, bytes]]:
    """Check the certificates. Return the chip's key, and what AMD says of the chip by extension."""
    try:
        vcek, ask, ark = map(x509.load_der_x509_certificate, (evidence.vcek, evidence.ask, evidence.ark))
        ask.verify_directly_issued_by(ark)
        vcek.verify_directly_issued_by(ask)
        chip_key = vcek.public_key()
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        raise AttestationError("the certificates do not form a chain from the root to the chip") from None
    for name, certificate in (("chip's", vcek), ("signing", ask), ("root", ark)):
        if not certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc:
            raise AttestationError(f"the {name} certificate has expired, or is not valid yet")
    _check_revocation(ask, ark, revoked, now)
    if not isinstance(chip_key, ec.EllipticCurvePublicKey) or not isinstance(chip_key.curve, ec.SECP384R1):
        raise AttestationError("the chip's key is not on the curve P-384")
    extensions = {}
    for extension in vcek.extensions:
        if isinstance(extension.value, x509.UnrecognizedExtension):
            suffix = extension.value.oid.dotted_string.removeprefix(f"{AMD_OID}.")
            extensions[suffix] = extension.value.value
    return chip_key, extensions


def _check_revocation(
    ask: x509.Certificate,
    ark: x509.Certificate,
    revoked: Sequence[x509.CertificateRevocationList],
    now: datetime.datetime,
) -> None:
    """Check the signing certificate against the root's revocation lists, if there are any lists."""
    roots_lists = [revocations for revocations in revoked if revocations.issuer == ark.subject]
    if revoked and not roots_lists:
        raise AttestationError("none of the revocation lists is for this kind of chip")
    for revocations in roots_lists:
        if not revocations.is_signature_valid(ark.public_key()):  # type: ignore[arg-type]
            raise AttestationError("a revocation list is not signed by the root")
        if revocations.next_update_utc and revocations.next_update_utc < now:
            raise AttestationError("a revocation list is out of date")
        if revocations.get_revoked_certificate_by_serial_number(ask.serial_number) is not None:
            raise AttestationError("the signing certificate is revoked")


def _check_signature(report: bytes, chip_key: ec.EllipticCurvePublicKey) -> None:
    """Check that the chip itself signed the report."""
    algorithm = _number(report, ReportField.SIGNATURE_ALGORITHM)
    if algorithm != ECDSA_P384 or _number(report, ReportField.KEY_FLAGS) & _SIGNING_KEY_BITS:
        raise AttestationError("the report is not signed by a chip's own key, with ECDSA P-384")
    r = _number(report, ReportField.SIGNATURE_R)
    s = _number(report, ReportField.SIGNATURE_S)
    try:
        chip_key.verify(
            encode_dss_signature(r, s), report[ReportField.SIGNED_PART], ec.ECDSA(hashes.SHA384())
        )
    except InvalidSignature:
        raise AttestationError(
            "the report's signature is wrong: it was changed, or is another chip's"
        ) from None


def _check_platform(report: bytes, extensions: Mapping[str, bytes], product: str, policy: Policy) -> None:
    """Check that the certificate is for the report's chip and firmware, and that those are new enough."""
    chip_id = extensions.get(CHIP_EXTENSION)
    if not chip_id or not report[ReportField.CHIP_ID].startswith(chip_id):
        raise AttestationError("the certificate is for another chip than the report")
    offsets = _TURIN_TCB_OFFSETS if product == "Turin" else _TCB_OFFSETS
    for part, offset in offsets.items():
        version = report[ReportField.REPORTED_TCB][offset]
        # The extension is a DER integer: a tag, a length, and the value.
        certified = extensions.get(TCB_EXTENSIONS[part], b"")
        if len(certified) < 3 or int.from_bytes(certified[2:], "big") != version:
            raise AttestationError(f"the certificate is for another {part} version than the report")
        least = getattr(policy.minimum_tcb, part)
        if version < least:
            raise AttestationError(
                f"the platform's {part} version is {version}, and the policy needs {least}"
            )


def _check_guest(report: bytes, policy: Policy, report_data: bytes) -> None:
    """Check what the enclave runs, that its host cannot look inside, and the data that it vouches for."""
    guest_policy = _number(report, ReportField.GUEST_POLICY)
    if guest_policy & _DEBUG_BIT:
        raise AttestationError("the enclave allows debugging, so its host can read its memory")
    if guest_policy & _MIGRATION_BIT:
        raise AttestationError("the enclave allows a migration agent, which could copy its memory")
    level = _number(report, ReportField.VMPL)
    if level != policy.vmpl:
        raise AttestationError(
            f"the report is from privilege level {level}, and the policy needs {policy.vmpl}"
        )
    measurement = report[ReportField.MEASUREMENT].hex()
    if measurement not in map(str.lower, policy.measurements):
        raise AttestationError(f"the enclave's measurement, {measurement}, is not among the policy's")
    if report[ReportField.REPORT_DATA] != report_data:
        raise AttestationError("the report is not bound to this key, nonce and run")
