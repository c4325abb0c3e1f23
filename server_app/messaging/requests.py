"""Asking clients something until enough of them have answered."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message

from fedshift.common.method import Turn
from fedshift.server_app.aggregation.name_order import dispatch_order
from fedshift.server_app.checkpoint import Progress
from fedshift.server_app.messaging.exchange import Exchange, Fault
from fedshift.server_app.messaging.federation import Federation


@dataclass(frozen=True)
class ClientRequest:
    images: dict[str, int]  # the clients, and how many images each has for it
    order: dict[str, Any]  # what its config record says, besides where the run stands
    write: Callable[[dict[str, int], ConfigRecord], Iterable[Message]]  # from each client's node, and that record
    fault: Fault
    needed: Callable[[Exchange], int]  # usable replies, given those so far
    attempts: int = 1


@dataclass(frozen=True)
class Requester:
    """It serves one round, which is the run's `number`th."""

    federation: Federation
    progress: Progress
    turn: Turn
    number: int

    def ask(self, request: ClientRequest, once: bool = False) -> Exchange:
        """Ask each client until it gives a usable reply: `attempts` times, or more while there are too few."""
        federation = self.federation
        result = Exchange()
        waiting = dispatch_order(request.images, federation.in_flight)
        for attempt in range(1 if once else max(request.attempts, federation.attempts)):
            lacking = request.needed(result) - len(result.replies)
            if attempt and not (waiting and (attempt < request.attempts or lacking > 0)):
                break
            if attempt:
                federation.observer.warn(f"Round {self.number} asks again: {result.explain()}")
                federation.allow_restart(waiting)
            nodes = federation.assign(waiting, lacking)
            config = ConfigRecord(federation.preamble | self.position(waiting) | request.order)
            result = result.then(federation.exchange(request.write(nodes, config), request.fault))
            result.dropped |= {name: "it is offline" for name in waiting if name not in nodes}
            if len(nodes) < lacking:  # It has waited a whole time-out for them.
                break
            waiting = [name for name in waiting if name in result.dropped]
        return result

    def position(self, clients: Iterable[str]) -> dict[str, Any]:
        """Where the run stands, and the last state that the server knows each client to have stored."""
        stored = self.progress.stored
        return {
            "task": self.turn.task,
            "round": self.turn.round,
            "server-round": self.progress.earlier_rounds + self.number,
            "stored": json.dumps({name: stored[name] for name in clients if name in stored}),
        }

    def quorum(self, asked: int) -> int:
        return math.ceil(round(self.federation.job.config.settings.quorum * asked, 9))

    def scorers_needed(self, asked: int) -> int:
        """A score over some of the images must not pass for one over all of them."""
        return asked if self.federation.scores_need_all else max(1, self.quorum(asked))
