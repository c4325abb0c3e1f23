"""A Flower Grid over a pool of workers, any of which can answer any message.

Flower's own Grid looks for messages ten times a second. This one wakes a worker, and then the server, at once.
"""

import time
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from flwr.app import Context, Error, Message

from fedshift.common.flower import codes
from fedshift.common.flower.grid import DirectGrid

RETRIES = 2  # of a message whose worker has died
_LONGEST_PULL = 0.5  # seconds


class PooledGrid(DirectGrid):
    """Messages start in the order in which they were pushed, each on whichever worker is free."""

    def __init__(self, workers: int) -> None:
        super().__init__({2 + place: {"partition-id": place} for place in range(workers)})
        self._senders = ThreadPoolExecutor(workers)
        self._replies: dict[str, Future[Message]] = {}

    @abstractmethod
    def _ask_a_worker(self, message: Message, context: Context) -> Message:
        """Wait for the reply. No more calls are under way at once than there are workers."""

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = self._numbered(messages)
        self._replies |= {key: self._senders.submit(self._answer, message) for key, message in pushed.items()}
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        awaited = {key: self._replies[key] for key in message_ids if key in self._replies}
        wait(awaited.values(), _LONGEST_PULL, FIRST_COMPLETED)
        return [self._replies.pop(key).result() for key, reply in awaited.items() if reply.done()]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        sent = list(self.push_messages(messages))
        wait([self._replies[key] for key in sent], timeout)
        return self.pull_messages(sent)

    def _answer(self, message: Message) -> Message:
        if time.time() > message.metadata.created_at + message.metadata.ttl:
            return Message(Error(codes.UNDELIVERED, "no worker became free in time"), reply_to=message)
        try:
            return self._ask_a_worker(message, self._context(message))
        except Exception as error:
            return Message(Error(codes.UNKNOWN, f"its worker failed: {error}"), reply_to=message)
