"""The hash by which a privacy ledger knows a record again."""

import hashlib


def short_hash(content: bytes) -> int:
    """Return the first 64 bits of the content's SHA-256."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
