"""TLS material for the coordinator, and a key for each site and helper."""

import base64
import datetime
import hashlib
import ipaddress
import re
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from simeon.errors import FileError
from simeon.privacy.identity import Identity, PublicIdentity
from simeon.storage import read_bytes, write_secret

_VALIDITY = datetime.timedelta(days=5 * 365)
_CLOCK_SKEW = datetime.timedelta(days=1)
_MAX_KEY_BYTES = 1 << 14
_FINGERPRINT_BYTES = 20
_SECRET_BYTES = 66  # enough for a private value on any of the curves
_PROTOCOL_KEYS = re.compile(r"\s([A-Za-z0-9+/]{86}==)\s*$")  # 64 bytes, as the comment of a public key
_ONLY_CERTIFIES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def fingerprint(content: bytes) -> str:
    """Return 160 bits of the content's digest, in groups that can be read out over a telephone."""
    return hashlib.sha256(content).digest()[:_FINGERPRINT_BYTES].hex("-", 2)


def make_certificates(host: str) -> tuple[bytes, bytes, bytes]:
    """Return a new authority's certificate, and the server's certificate and key, all as PEM.

    The authority's key is not kept, so it can certify nothing else.
    """
    authority_key = _generate_key()
    server_key = _generate_key()
    authority_extensions = [x509.BasicConstraints(ca=True, path_length=0), _ONLY_CERTIFIES]
    server_extensions = [
        x509.BasicConstraints(ca=False, path_length=None),
        x509.SubjectAlternativeName(map(_general_name, {host, "127.0.0.1"})),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    ]
    return (
        _certificate("authority", authority_key, authority_key, authority_extensions),
        _certificate("server", server_key, authority_key, server_extensions),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def make_key(path: Path) -> None:
    """Write a new private key, in OpenSSH's format, as Flower wants it."""
    write_secret(path, _generate_key().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return the key in a file. Raises a FileError if it is no such key, or if others may read it."""
    content = read_bytes(path, _MAX_KEY_BYTES)
    if path.stat().st_mode & 0o077:
        raise FileError(f"others may read {path}: run chmod 600 on it, or make a new key if they could have")
    try:
        key = serialization.load_ssh_private_key(content, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FileError(f"{path} is not an ECDSA private key in OpenSSH's format, without a password")
    return key


def public_line(private_file: Path) -> str:
    """Return the line of a party's key.pub: Flower's key, with the protocols' keys as its comment."""
    return _line(read_private_key(private_file).public_key(), identity("", private_file).public)


def read_public_line(path: Path) -> str:
    """Return the line in a key.pub, as `public_line` gave it. Raises a FileError if it is no such line."""
    text = read_bytes(path, _MAX_KEY_BYTES).decode("utf-8-sig", "replace")
    return _line(_parse_public_key(text, path), public_identity(str(path), text))


def identity(name: str, private_file: Path) -> Identity:
    """Return a party's keys for the protocols. They follow from the file's, so it has one secret to keep."""
    secret = read_private_key(private_file).private_numbers().private_value
    return Identity(name, secret.to_bytes(_SECRET_BYTES, "big"))


def public_identity(name: str, line: str) -> PublicIdentity:
    """Return the protocols' public keys in a line of key.pub. Raises a FileError if it has none."""
    match = _PROTOCOL_KEYS.search(line)
    if match is None:
        raise FileError(
            f"the key of {name!r} is incomplete: it must be all of a key.pub from `simeon site key`"
        )
    return PublicIdentity(name, base64.b64decode(match[1]))


def as_registered(line: str) -> bytes:
    """Return the key in a line of key.pub, in the form in which a SuperLink holds a node's."""
    key = _parse_public_key(line, "the roster's key")
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _certificate(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    authority_key: ec.EllipticCurvePrivateKey,
    extensions: list[x509.ExtensionType],
) -> bytes:
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=Simeon federation authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN=Simeon federation {name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + _VALIDITY,
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
    ]
    for extension in identifiers + extensions:
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _line(flower_key: ec.EllipticCurvePublicKey, protocol_keys: PublicIdentity) -> str:
    key = flower_key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    comment = base64.b64encode(protocol_keys.keys).decode()
    return f"{key} {comment}"


def _parse_public_key(line: str, source: object) -> ec.EllipticCurvePublicKey:
    if "PRIVATE KEY" in line:
        raise FileError(
            f"{source} is a private key, which must stay at its site: make a new one, and send key.pub"
        )
    try:
        key = serialization.load_ssh_public_key(line.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise FileError(f"{source} is not an ECDSA public key in OpenSSH's format, on one line")
    return key
