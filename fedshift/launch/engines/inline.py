"""A Flower Grid that runs the ClientApp in this process, for tests and debuggers."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Message

from fedshift.client_app.app import app
from fedshift.common.flower.grid import DirectGrid


class InlineGrid(DirectGrid):
    """`intercept(message, reply)` sees every exchange, and returns the reply to deliver or None to lose it.

    `nodes` are node ids, or a mapping from them to node configs.
    """

    def __init__(
        self,
        nodes: Iterable[int] | dict[int, dict[str, Any]] = (2,),
        intercept: Callable[[Message, Message], Message | None] = lambda message, reply: reply,
    ) -> None:
        super().__init__(nodes if isinstance(nodes, dict) else {node: {} for node in nodes})
        self._intercept = intercept
        self._waiting: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = self._numbered(messages)
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        messages = [self._waiting.pop(key) for key in message_ids if key in self._waiting]
        replies = [self._intercept(message, app(message, self._context(message))) for message in messages]
        return [reply for reply in replies if reply is not None]
