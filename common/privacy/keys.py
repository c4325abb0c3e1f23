"""The sites' lasting keys, by which they know the server and each other."""

import hashlib
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedshift.common.errors import UserError

PEERS = "peers"  # the folder of a site's bundle with the other sites' public keys
_MAKE_A_KEY = "Make one with: ssh-keygen -t ecdsa -b 384 -N '' -f site.key"


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Short enough to read out on the telephone."""
    point = key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)
    return hashlib.sha256(point).digest()[:16].hex("-", 2)


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(path.read_bytes())
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        raise UserError(f"{path} is not a public key in OpenSSH's format: {error}") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError(f"{path} is not an ECDSA key. {_MAKE_A_KEY}")
    return key


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), password=None)
    except OSError as error:
        advice = "In a container, set FEDSHIFT_USER to its owner."
        raise UserError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise UserError(f"{path} is not a private key in OpenSSH's format, without a passphrase: {error}") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{path} is not an ECDSA key. {_MAKE_A_KEY}")
    return key
