"""Certificates and passwords for the broker that the coordinator serves.

All are derived from the project's signing key or a site's key. So the store is the only thing to
back up, and a new key retires everything that came from the old one.
"""

import base64
import hmac
import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from siftline_central.store.database import Identity

# A site without a clock wakes in 1970, and nobody is there on the day that a certificate expires.
_VALID = datetime(1969, 12, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


def password_for(key: bytes) -> str:
    return base64.urlsafe_b64encode(_derive(key, "broker login")[:18]).decode()


def authority_pem(identity: Identity) -> str:
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    extensions = x509.BasicConstraints(ca=True, path_length=0), signs_certificates
    return _certificate(identity, "authority", extensions)


def server_pem(identity: Identity, hosts: Iterable[str]) -> str:
    """The broker's certificate for these names and addresses, then its private key."""
    names = x509.SubjectAlternativeName([_name_of(host) for host in sorted(set(hosts))])
    purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    key = _key(identity, "broker").private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return _certificate(identity, "broker", (names, purpose)) + key.decode()


def _certificate(identity: Identity, role: str, extensions: Iterable[x509.ExtensionType]) -> str:
    signer, public_key = _key(identity, "authority"), _key(identity, role).public_key()
    builder = x509.CertificateBuilder(
        _subject(identity, "authority"),
        _subject(identity, role),
        public_key,
        x509.random_serial_number(),
    )
    builder = builder.not_valid_before(_VALID[0]).not_valid_after(_VALID[1])
    for extension in extensions:
        builder = builder.add_extension(extension, critical=role == "authority")
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(public_key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def _subject(identity: Identity, role: str) -> x509.Name:
    return x509.Name(
        [x509.NameAttribute(NameOID.COMMON_NAME, f"Siftline {identity.project} {role}")]
    )


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key(identity: Identity, role: str) -> ec.EllipticCurvePrivateKey:
    curve, secret = ec.SECP256R1(), _derive(identity.signing_key, f"{role} key")
    return ec.derive_private_key(1 + int.from_bytes(secret[:31]), curve)  # below the curve's order


def _derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, f"siftline {purpose} 1".encode(), "sha256")
