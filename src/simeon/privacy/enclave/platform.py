"""A party's means to give evidence, through Linux's configfs-tsm, or to check it."""

import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from cryptography import x509

from simeon.errors import RefusalError
from simeon.privacy.enclave.snp import AttestationError, Evidence, Policy, verify

REPORTS = Path("/sys/kernel/config/tsm/report")
GUIDS = {
    "vcek": UUID("63da758d-e664-4564-adc5-f4b93be8accd"),
    "ask": UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782"),
    "ark": UUID("c0b406a4-a803-4952-9743-3fb6014cd0ae"),
}
_ENTRY = struct.Struct("<16sII")
_MOST_ENTRIES = 64


def certificates(table: bytes) -> dict[str, bytes]:
    """Return the three certificates in the host's table. Raises an AttestationError if one is missing.

    The table has entries of a GUID, an offset and a length, and then an entry of zeros.
    """
    entry_count = min(len(table) // _ENTRY.size, _MOST_ENTRIES)
    by_guid = {}
    for guid, offset, length in _ENTRY.iter_unpack(table[: entry_count * _ENTRY.size]):
        if not any(guid):
            break
        by_guid[UUID(bytes=guid)] = table[offset : offset + length]
    for name, guid in GUIDS.items():
        if not by_guid.get(guid):
            raise AttestationError(
                f"the host does not supply the {name.upper()} certificate with its reports"
            )
    return {name: by_guid[guid] for name, guid in GUIDS.items()}


@contextmanager
def _request() -> Iterator[Path]:
    """Make a new folder, which the kernel fills with the files of one request, and remove it afterwards."""
    folder = REPORTS / f"simeon-{secrets.token_hex(8)}"
    folder.mkdir()
    try:
        yield folder
    finally:
        folder.rmdir()


def _read_report(folder: Path, report_data: bytes) -> tuple[bytes, bytes]:
    """Have the chip sign that data, and return its report and the host's table of certificates."""
    provider = (folder / "provider").read_text().strip()
    if provider != "sev_guest":
        raise AttestationError(f"this machine's evidence is {provider!r}, not SEV-SNP")
    generation = int((folder / "generation").read_text())
    (folder / "inblob").write_bytes(report_data)
    report = (folder / "outblob").read_bytes()
    table = (folder / "auxblob").read_bytes()
    if int((folder / "generation").read_text()) != generation + 1:
        raise AttestationError("another process wrote to the request for evidence")
    return report, table


@dataclass(frozen=True)
class Platform:
    """Real hardware, and AMD's roots alone. Nothing falls back from it.

    Args:
        policy: What a site demands of an enclave. The enclave itself needs none.
        revoked: AMD's revocation lists, if the site has any.
    """

    policy: Policy | None = None
    revoked: Sequence[x509.CertificateRevocationList] = ()

    def attest(self, report_data: bytes) -> Evidence:
        """Return this machine's evidence for 64 bytes of data. Raises an AttestationError if it has none."""
        try:
            with _request() as folder:
                report, table = _read_report(folder, report_data)
        except OSError as error:
            raise AttestationError(
                f"this is no SEV-SNP guest, or may not use {REPORTS}: {error.strerror}"
            ) from error
        return Evidence(report, **certificates(table))

    def verify(self, evidence: Evidence, report_data: bytes) -> None:
        """Raise a RefusalError unless there is a policy, and the evidence meets it and holds that data."""
        if self.policy is None:
            raise RefusalError("this site has no policy for enclaves")
        verify(evidence, self.policy, report_data, revoked=self.revoked)
