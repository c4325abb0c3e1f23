"""A Flower Grid that runs the ClientApp in this process, for tests and debuggers."""

import uuid
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedshift.client_app.app import app

_RUN_ID = _SERVER_NODE = 1


class InlineGrid(Grid):
    """`intercept(message, reply)` sees every exchange, and returns the reply to deliver or None to lose it.

    `nodes` are node ids, or a mapping from them to node configs.
    """

    def __init__(
        self,
        nodes: Iterable[int] | dict[int, dict[str, Any]] = (2,),
        intercept: Callable[[Message, Message], Message | None] = lambda message, reply: reply,
    ) -> None:
        self.nodes = nodes if isinstance(nodes, dict) else {node: {} for node in nodes}
        self._intercept = intercept
        self._waiting: dict[str, Message] = {}
        self.set_run(Run.create_empty(_RUN_ID))

    def set_run(self, run: Run) -> None:
        self._run = run
        # Flower builds a Message only inside a run.
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run.run_id, 1, _SERVER_NODE

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=node, name=config.get("site")) for node, config in self.nodes.items()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in pushed.items():
            message.metadata.__dict__["_message_id"] = message_id  # as Flower's own grids do
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = []
        for message in [self._waiting.pop(key) for key in message_ids if key in self._waiting]:
            node = message.metadata.dst_node_id
            context = Context(self._run.run_id, node, self.nodes.get(node, {}), RecordDict(), {})
            if (reply := self._intercept(message, app(message, context))) is not None:
                replies.append(reply)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
