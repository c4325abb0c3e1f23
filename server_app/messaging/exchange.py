"""One exchange of messages with named clients over a Flower Grid, in bounded time."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fedshift.common.flower import codes
from fedshift.common.flower.inbox import Inbox
from fedshift.common.protocol.records import WITHHELD
from fedshift.common.protocol.wake_up import wake_up
from fedshift.common.protocol.wire import sizes_of

Fault = Callable[[str, Message], str | None]  # why a client's reply must not be used, if there is a reason
FindLost = Callable[[Mapping[str, str]], dict[str, str]]  # from message ids with their clients, to ids with reasons

TOO_FEW = "it has, or would use, fewer images or patients than min-shard allows"


@dataclass
class Exchange:
    replies: dict[str, Message] = field(default_factory=dict)  # in name order
    dropped: dict[str, str] = field(default_factory=dict)  # client -> reason
    refused: list[str] = field(default_factory=list)  # those of the dropped whose reason the user can mend
    crashed: list[str] = field(default_factory=list)  # those of the dropped whose code raised, or whose worker died
    withheld: dict[str, int] = field(default_factory=dict)  # client -> images
    up: Counter[str] = field(default_factory=Counter)  # bytes, by record
    down: Counter[str] = field(default_factory=Counter)

    @property
    def bytes_up(self) -> int:
        return self.up.total()

    @property
    def bytes_down(self) -> int:
        return self.down.total()

    def then(self, retry: "Exchange") -> "Exchange":
        """The outcome after those who were dropped have been asked again."""
        replies = dict(sorted((self.replies | retry.replies).items()))
        up = self.up + retry.up
        down = self.down + retry.down
        return Exchange(
            replies,
            retry.dropped,
            retry.refused,
            self.crashed + retry.crashed,
            self.withheld | retry.withheld,
            up,
            down,
        )

    def explain(self) -> str:
        """Why clients were left out, with each distinct reason once."""
        by_reason: dict[str, list[str]] = {}
        small = dict.fromkeys(self.withheld, TOO_FEW)
        for client, reason in (self.dropped | small).items():
            by_reason.setdefault(reason, []).append(client)
        return "\n".join(f"{', '.join(clients)}: {reason}" for reason, clients in by_reason.items())

    def take(self, client: str, reply: Message | str, fault: Fault) -> None:
        if isinstance(reply, str):
            self.dropped[client] = reply
            return
        if reply.has_error():
            reason = _reason(reply.error)
            if reply.error.code == codes.REFUSED:
                self.refused.append(client)
            elif reply.error.code != codes.UNDELIVERED:
                self.crashed.append(client)
            printable = "".join(char for char in reason if char.isprintable() or char == "\n")
            self.dropped[client] = printable.strip()
            return
        metrics: Any = reply.content.metric_records.get("metrics") or {}
        try:
            self.up.update(sizes_of(reply.content))
            problem = fault(client, reply)
        except OSError:  # The server's own disk is full.
            raise
        except Exception as error:  # Whatever a reply makes a check raise is that client's fault, not the run's.
            problem = f"its reply cannot be read: {error!a:.200}"
        if problem:
            self.dropped[client] = problem
        elif WITHHELD in metrics:
            self.withheld[client] = metrics[WITHHELD]
        else:
            self.replies[client] = reply


def _reason(error: Error) -> str:
    # Flower blames a missed heartbeat, but a restarted site is also gone between leaving and joining again.
    if error.code == codes.NODE_GONE:
        return "it was restarted, or it went offline"
    return error.reason or f"error {error.code}"


def is_withheld(reply: Message) -> bool:
    return WITHHELD in reply.content.metric_records.get("metrics", {})


def no_fault(client: str, reply: Message) -> None:
    return None


@dataclass(frozen=True)
class Pace:
    timeout: float
    poll: float  # seconds between looks for replies
    in_flight: int  # the most messages that are unanswered at once


class Stopwatch:
    """It leaves out most of a long gap between two readings, in which the server was paused or its machine asleep."""

    def __init__(self, longest_step: float) -> None:
        self._longest_step = longest_step
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self._longest_step)
        self._read_at = now
        return self._seconds


def exchange(grid: Grid, messages: Iterable[Message], fault: Fault, pace: Pace, find_lost: FindLost | None) -> Exchange:
    """Send, and wait for the replies. One that is late or lost, is an error or has a `fault` is dropped."""
    unsent = deque(messages)
    result = Exchange()
    pending: dict[str, str] = {}  # By message id: the error reply for a lost node does not come from that node.
    inbox = Inbox(grid)
    waited = Stopwatch(longest_step=pace.timeout / 10)

    def send_more() -> None:
        batch = [unsent.popleft() for _ in range(min(len(unsent), pace.in_flight - len(pending)))]
        for message in batch:
            result.down.update(sizes_of(message.content))
        for key, message in zip(grid.push_messages(batch) if batch else [], batch, strict=True):
            if key:
                pending[key] = _client(message)
            else:
                result.dropped[_client(message)] = "the SuperLink took no message for it"
        wake_up(map(_client, batch))

    while unsent or pending:
        send_more()
        # Both are judged before the last look, so that a reply which came meanwhile still counts.
        expired = waited.read() > pace.timeout
        lost = find_lost(pending) if find_lost else {}
        arrived = lost | inbox.collect(pending)
        for key in list(arrived):  # Each is checked while others are still training.
            result.take(pending.pop(key), arrived.pop(key), fault)
        if expired:
            break
        if pending and not (unsent and len(pending) < pace.in_flight):
            time.sleep(pace.poll)
    result.dropped |= dict.fromkeys(
        [*pending.values(), *map(_client, unsent)], f"no reply within round-timeout={pace.timeout:g} s"
    )
    result.replies = dict(sorted(result.replies.items()))
    result.dropped = dict(sorted(result.dropped.items()))
    result.withheld = dict(sorted(result.withheld.items()))
    return result


def _client(message: Message) -> str:
    return str(message.content["config"]["client"])
