"""Collecting replies from a Grid without ever waiting for one.

The Grid of a deployment waits for a reply that has been announced until all of it is there, for up to two hours.
One site with a stalled link would hold up the others' replies, and the round's time-out.
"""

from collections.abc import Collection

from flwr.app import Message
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest, PullObjectResponse
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid

from fedshift.common.flower.download import Download, LostMessageError

Replies = dict[str, Message | str]  # by the id of the message that they answer; text says why a reply was lost


class Inbox:
    """It serves one exchange."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._arriving: dict[str, Download] = {}

    def collect(self, awaited: Collection[str]) -> Replies:
        """Those replies to the `awaited` messages that have become whole, or were lost, since the last call."""
        if isinstance(self._grid, HttpGrid):
            return self._collect_pieces(self._grid, awaited)
        return {reply.metadata.reply_to_message_id: reply for reply in self._grid.pull_messages(list(awaited))}

    def _collect_pieces(self, grid: HttpGrid, awaited: Collection[str]) -> Replies:
        client = grid._runtime_client
        node = grid.node
        run = grid.run.run_id

        def pull(piece: str) -> PullObjectResponse:
            return client.PullObject(PullObjectRequest(node=node, run_id=run, object_id=piece))

        if unannounced := [key for key in awaited if key not in self._arriving]:
            announced = client.PullMessages(PullAppMessagesRequest(message_ids=unannounced))
            for message, tree in zip(announced.messages_list, announced.message_object_trees, strict=True):
                self._arriving[message.metadata.reply_to_message_id] = Download(tree)

        replies: Replies = {}
        for key in [key for key in awaited if key in self._arriving]:
            try:
                if (reply := self._arriving[key].advance(pull)) is None:
                    continue
                replies[key] = reply
            except LostMessageError as error:
                replies[key] = str(error)
            whole = self._arriving.pop(key)
            client.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(node=node, run_id=run, message_object_id=whole.id)
            )
        return replies
