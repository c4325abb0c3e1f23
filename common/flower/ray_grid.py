"""A Flower Grid over the Ray backend of Flower's simulation.

Flower's own Grid looks for messages ten times a second. This one wakes a worker, and then the server, at once.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from flwr.app import Error, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

from fedshift.common.flower import codes
from fedshift.common.flower.grid import DirectGrid

_LONGEST_PULL = 0.5  # seconds


class RayGrid(DirectGrid):
    """Messages start in the order in which they were pushed, each on whichever worker is free."""

    def __init__(self, load_app: Callable[[], ClientApp], cpus_each: float, gpus_each: float) -> None:
        resources: Any = {"num_cpus": cpus_each, "num_gpus": gpus_each}
        # Flower hands these to Ray as actor options. It would itself go on sending messages to a dead actor.
        self._backend = RayBackend({"client_resources": resources | {"max_restarts": -1, "max_task_retries": 2}})
        self._backend.build(load_app)
        super().__init__({2 + place: {"partition-id": place} for place in range(self._backend.num_workers)})
        self._senders = ThreadPoolExecutor(self._backend.num_workers)
        self._replies: dict[str, Future[Message]] = {}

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
            return self._backend.process_message(message, self._context(message))[0]
        except Exception as error:
            return Message(Error(codes.UNKNOWN, f"its worker failed: {error}"), reply_to=message)
