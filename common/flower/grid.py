"""What a Flower Grid needs when no SuperLink stands behind it."""

import uuid
from collections.abc import Iterable
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

_RUN_ID = _SERVER_NODE = 1


class DirectGrid(Grid):
    """`nodes` maps node ids to node configs. A subclass pushes and pulls the messages."""

    def __init__(self, nodes: dict[int, dict[str, Any]]) -> None:
        self.nodes = nodes
        self.set_run(Run.create_empty(_RUN_ID))

    def set_run(self, run: Run) -> None:
        self._run = run
        # Flower builds a Message only inside a run.
        TaskIdentity.run_id = run.run_id
        TaskIdentity.task_id = 1
        TaskIdentity.node_id = _SERVER_NODE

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

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _context(self, message: Message) -> Context:
        node = message.metadata.dst_node_id
        return Context(self._run.run_id, node, self.nodes.get(node, {}), RecordDict(), {})

    @staticmethod
    def _numbered(messages: Iterable[Message]) -> dict[str, Message]:
        numbered = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in numbered.items():
            message.metadata.__dict__["_message_id"] = message_id  # as Flower's own grids do
        return numbered
