"""The primitives of secure aggregation, all from `cryptography` and PyCryptodome."""

import hashlib
from collections.abc import Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedshift.common.protocol.records import Tensors

SEED_BYTES = 16  # the size of a secret in PyCryptodome's Shamir
_CHUNK = 2**14  # numbers, which stay in the processor's cache
_ONLY_NONCE = bytes(12)  # Each key seals one message.


def _derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=b"fedshift " + purpose).derive(secret)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, b"key"))


def public_key(seed: bytes) -> bytes:
    return _private_key(seed).public_key().public_bytes_raw()


def _agree(seed: bytes, theirs: bytes, purpose: bytes) -> bytes:
    return _derive(_private_key(seed).exchange(X25519PublicKey.from_public_bytes(theirs)), purpose)


def seal(seed: bytes, theirs: bytes, route: bytes, message: bytes) -> bytes:
    """`route` names the sum, the sender and the recipient."""
    return AESGCM(_agree(seed, theirs, b"seal " + route)).encrypt(_ONLY_NONCE, message, None)


def unseal(seed: bytes, theirs: bytes, route: bytes, sealed: bytes) -> bytes:
    return AESGCM(_agree(seed, theirs, b"seal " + route)).decrypt(_ONLY_NONCE, sealed, None)


def split_secret(seed: bytes, threshold: int, count: int) -> list[bytes]:
    return [share for _, share in Shamir.split(threshold, count, seed, ssss=False)]


def join_secret(shares: Mapping[int, bytes]) -> bytes:
    """`shares` are keyed by their place in what `split_secret` returned."""
    return Shamir.combine([(place + 1, share) for place, share in shares.items()], ssss=False)


def add_self_mask(vector: np.ndarray, seed: bytes, sign: int) -> None:
    _add_stream(vector, _derive(seed, b"self mask"), sign)


def add_pair_mask(vector: np.ndarray, seed: bytes, theirs: bytes, subject: bytes, sign: int) -> None:
    """`subject` is a hash of the model that was sent and of the vector's layout. Masks cancel only if it is the same.

    That stops the attack of Pasquini et al., "Eluding Secure Aggregation via Model Inconsistency", CCS 2022.
    """
    _add_stream(vector, _agree(seed, theirs, b"pair mask " + subject), sign)


def _add_stream(vector: np.ndarray, key: bytes, sign: int) -> None:
    """AES in counter mode. Each key makes one stream."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    zeros = bytes(8 * _CHUNK)
    buffer = bytearray(8 * _CHUNK + 15)
    mask = np.frombuffer(buffer, dtype="<u8", count=_CHUNK)
    for start in range(0, len(vector), _CHUNK):
        stream.update_into(zeros, buffer)
        part = vector[start : start + _CHUNK]
        if sign > 0:
            part += mask[: len(part)]
        else:
            part -= mask[: len(part)]


def digest_of(records: Mapping[str, Tensors]) -> bytes:
    digest = hashlib.sha256()
    for record, tensors in sorted(records.items()):
        for name, tensor in sorted(tensors.items()):
            digest.update(ascii((record, name, tensor.dtype, tuple(tensor.shape))).encode())
            digest.update(tensor.cpu().contiguous().flatten().numpy().data)
    return digest.digest()
