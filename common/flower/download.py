"""A message on its way from the SuperLink. Flower announces a message first, and its pieces follow."""

from collections.abc import Callable

from flwr.app import Message
from flwr.proto.message_pb2 import ObjectTree, PullObjectResponse
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedshift.common.protocol.activity import activity


class LostMessageError(Exception):
    """The message will never be whole."""


class Download:
    def __init__(self, tree: ObjectTree) -> None:
        self.id = tree.object_id
        self._missing = list(dict.fromkeys(piece.object_id for piece in iterate_object_tree(tree)))
        self._pieces: dict[str, bytes] = {}

    def advance(self, pull: Callable[[str], PullObjectResponse]) -> Message | None:
        """Fetch the pieces that are there, without waiting for more. Return the message once it is whole."""
        while self._missing:
            response = pull(self._missing[0])
            if not response.object_found:
                raise LostMessageError("its upload was broken off")
            if not response.object_available:
                return None
            self._pieces[self._missing.pop(0)] = response.object_content
            activity.advance(images=0)
        try:
            message = inflate_object_from_contents(self.id, self._pieces)
        except Exception as error:  # The sender chose these bytes.
            raise LostMessageError(f"its message cannot be read: {error!a:.200}") from error
        if not isinstance(message, Message):
            raise LostMessageError("what it sent is not a message")
        message.metadata.__dict__["_message_id"] = self.id  # as Flower itself does
        return message
