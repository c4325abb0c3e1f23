"""Exchanging messages with named clients over a Flower Grid, in bounded time."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedshift.common.errors import RunError, UserError
from fedshift.common.method import Server
from fedshift.common.method.server import read_update
from fedshift.common.roster import Roster
from fedshift.common.wire import REFUSAL, WITHHELD, all_finite, mismatch, size_of

_POLL = 0.02
_NODE_WAIT = 120
_MOST_NODES = 256


@dataclass
class Exchange:
    replies: dict[str, Message] = field(default_factory=dict)  # in name order
    dropped: dict[str, str] = field(default_factory=dict)  # client -> reason
    withheld: dict[str, int] = field(default_factory=dict)  # client -> images
    bytes_up: int = 0
    bytes_down: int = 0

    def then(self, retry: "Exchange") -> "Exchange":
        """The outcome after those who were dropped have been asked again."""
        replies = dict(sorted((self.replies | retry.replies).items()))
        up, down = self.bytes_up + retry.bytes_up, self.bytes_down + retry.bytes_down
        return Exchange(replies, retry.dropped, self.withheld | retry.withheld, up, down)

    def explain(self) -> str:
        """Why clients were left out, with each distinct reason once."""
        by_reason: dict[str, list[str]] = {}
        small = dict.fromkeys(self.withheld, "it has fewer images than min-shard")
        for client, reason in (self.dropped | small).items():
            by_reason.setdefault(reason, []).append(client)
        return "\n".join(f"{', '.join(clients)}: {reason}" for reason, clients in by_reason.items())


class Federation:
    def __init__(self, grid: Grid, timeout: float) -> None:
        self.grid, self._timeout = grid, timeout
        self._nodes: list[int] = []

    def greet(self, config: ConfigRecord) -> Roster:
        """Ask the nodes to describe the data. They all say the same, but every worker gets ready meanwhile."""
        nodes = {f"node {node}": node for node in self._connected()[:_MOST_NODES]}
        exchange = self.exchange(
            Message(RecordDict({"config": ConfigRecord({**config, "client": name})}), node, MessageType.QUERY)
            for name, node in nodes.items()
        )
        if not exchange.replies:
            raise RunError(f"The data could not be described.\n{exchange.explain()}")
        answers: dict[int, Any] = {nodes[name]: reply.content["config"] for name, reply in exchange.replies.items()}
        self._nodes = sorted(answers, key=lambda node: answers[node]["partition"])
        return Roster.model_validate_json(answers[self._nodes[0]]["roster"])

    def assign(self, clients: Sequence[str]) -> dict[str, int]:
        """Any simulated node can play any client. Flower serves nodes by partition, so clients start in this order."""
        return {client: self._nodes[place % len(self._nodes)] for place, client in enumerate(clients)}

    def _connected(self) -> list[int]:
        """The nodes, once there are some and their number has stopped growing."""
        deadline = time.monotonic() + (patience := min(self._timeout, _NODE_WAIT))
        known: list[int] = []
        while len(nodes := list(self.grid.get_node_ids())) > len(known) or not nodes:
            if not nodes and time.monotonic() > deadline:
                raise RunError(f"No SuperNode connected within {patience:g} s.")
            known = nodes
            time.sleep(_POLL)
        return nodes

    def exchange(
        self, messages: Iterable[Message], fault: Callable[[str, Message], str | None] = lambda client, reply: None
    ) -> Exchange:
        """Send, and wait for the replies. One that is late, is an error or has a `fault` is dropped."""
        messages = list(messages)
        result = Exchange(bytes_down=sum(size_of(message.content) for message in messages))
        clients = [str(message.content["config"]["client"]) for message in messages]
        # Match by message id: the error reply for a lost node does not come from that node.
        pending = dict(zip(self.grid.push_messages(messages), clients, strict=True))
        arrived: dict[str, Message] = {}
        deadline = time.monotonic() + self._timeout
        while True:
            for reply in self.grid.pull_messages(list(pending)):
                arrived[pending.pop(reply.metadata.reply_to_message_id)] = reply
            if not pending or time.monotonic() > deadline:
                break
            time.sleep(_POLL)

        for client in sorted(clients):
            if client not in arrived:
                result.dropped[client] = f"no reply within round-timeout={self._timeout:g} s"
            elif (reply := arrived[client]).has_error():
                reason = reply.error.reason or f"error {reply.error.code}"
                if reason.startswith(REFUSAL):
                    raise UserError(reason.removeprefix(REFUSAL))
                result.dropped[client] = reason.strip()
            else:
                result.bytes_up += size_of(reply.content)
                if isinstance(count := reply.content.metric_records.get("metrics", {}).get(WITHHELD), int):
                    result.withheld[client] = count
                elif problem := fault(client, reply):
                    result.dropped[client] = problem
                else:
                    result.replies[client] = reply
        return result


def training_fault(server: Server, client: str, reply: Message) -> str | None:
    """Why a reply must not be aggregated, if there is a reason."""
    try:
        update = read_update(reply.content)
    except (KeyError, ValueError, OverflowError) as error:
        return f"its reply cannot be read: {error}"
    if update.client != client:
        return f"it answered as '{update.client}'"
    if update.examples < 1:
        return "it trained on no images"
    for name, template in server.expected(client).items():
        if name not in update.records:
            return f"its reply lacks '{name}'"
        if template is not None and (problem := mismatch(update.records[name], template)):
            return f"in its '{name}', {problem}"
    if not all_finite(update.records):
        return "its reply holds NaN or infinity; if training diverged, lower lr or set clip-norm"
    return None
