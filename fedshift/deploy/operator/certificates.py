"""The certificate authority, and the server's certificate."""

import ipaddress
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_VALID = timedelta(days=3650)
_USAGES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
_MORE_USAGES = ("key_cert_sign", "crl_sign", "encipher_only", "decipher_only")


def write_secret(path: Path, content: bytes) -> None:
    """Only its owner can read it, from the first byte on. An existing file is never replaced."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def issue_certificates(authority: Path, server: Path, host: str) -> None:
    """The server's certificate names loopback too, since the gateway and the operator reach it there."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name("fedshift deployment CA")
    now = datetime.now(UTC)

    def certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> bytes:
        is_authority = key is authority_key
        usage = dict.fromkeys(_USAGES + _MORE_USAGES, False) | {"key_cert_sign" if is_authority else _USAGES[0]: True}
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - timedelta(days=1), now + _VALID
        )
        for extension in (x509.BasicConstraints(is_authority, 0 if is_authority else None), x509.KeyUsage(**usage)):
            builder = builder.add_extension(extension, critical=True)
        own = key.public_key()
        issuers = authority_key.public_key()
        ids = (
            x509.SubjectKeyIdentifier.from_public_key(own),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuers),
        )
        for other in (*ids, *more):
            builder = builder.add_extension(other, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    names = x509.SubjectAlternativeName([_host_name(name) for name in dict.fromkeys([host, "localhost", "127.0.0.1"])])
    serving = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    (server / "server.crt").write_bytes(certificate(_name("fedshift server"), server_key, names, serving))
    root = certificate(issuer, authority_key)
    for folder, name, key in ((authority, "ca.key", authority_key), (server, "server.key", server_key)):
        write_secret(folder / name, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        (folder / "ca.crt").write_bytes(root)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
