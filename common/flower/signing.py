"""The server's signature on a message. Flower lets any node address any other, and does not check the sender."""

import base64
import json

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message

_ALGORITHM = ec.ECDSA(hashes.SHA256())


def sign(message: Message, key: ec.EllipticCurvePrivateKey) -> None:
    """The signature travels as the group id, which is free text that fedshift does not use otherwise."""
    message.metadata.group_id = base64.b64encode(key.sign(_statement(message), _ALGORITHM)).decode()


def is_signed(message: Message, key: ec.EllipticCurvePublicKey, node: int) -> bool:
    """Whether the holder of `key` wrote the message, and for this `node`."""
    if not message.has_content() or message.metadata.dst_node_id != node:
        return False
    try:
        key.verify(base64.b64decode(message.metadata.group_id), _statement(message), _ALGORITHM)
    except (ValueError, InvalidSignature):
        return False
    for array in (array for record in message.content.array_records.values() for array in record.values()):
        array.__dict__.pop("_chunks", None)  # Hashing has left views of its data, which no pipe can carry.
    return True


def _statement(message: Message) -> bytes:
    """An object's id is a hash of all that it holds."""
    head = message.metadata
    about = [head.run_id, head.dst_node_id, head.message_type, float(head.created_at), float(head.ttl)]
    return json.dumps(["fedshift message", *about, message.content.object_id]).encode()
