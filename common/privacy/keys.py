"""The sites' lasting keys, by which they know the server and each other."""

import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.common.errors import UserError

PEERS = "peers"  # in a site's bundle, a folder of other sites' public keys
INVITATION = "invitation.key"  # in a site's bundle, the secret with which it enrols its key
_MAKE_A_KEY = "Make one with: ssh-keygen -t ecdsa -b 384 -N '' -f site.key"


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Short enough to read out on the telephone."""
    point = key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)
    return hashlib.sha256(point).digest()[:16].hex("-", 2)


def new_private_key() -> bytes:
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )


def public_key_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def parse_public_key(content: bytes, source: object) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(content)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise UserError(f"{source} is not a public key in OpenSSH's format: {error}") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError(f"{source} is not an ECDSA key. {_MAKE_A_KEY}")
    return key


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    return parse_public_key(read_secret(path), path)


def read_invitation(path: Path) -> str:
    return read_secret(path).decode(errors="replace").strip()


def read_secret(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        advice = "In a container, set FEDSHIFT_USER to its owner."
        raise UserError(f"Cannot read {path}: {error.strerror}. {advice}") from error


def read_server_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(read_secret(path), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{path} is not the ECDSA key that `fedshift deploy init` made.")
    return key


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(read_secret(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise UserError(f"{path} is not a private key in OpenSSH's format, without a passphrase: {error}") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{path} is not an ECDSA key. {_MAKE_A_KEY}")
    return key
