"""Folding replies in name order, whatever order they arrive in, with a bounded number in memory."""

import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from fedshift.common.method import Update
from fedshift.common.storage.tensor_files import load_groups, save_groups


class InOrder:
    """An update that comes before its turn waits in memory, or on disk once `room` others are waiting there."""

    def __init__(self, clients: Iterable[str], fold: Callable[[Update], None], room: int) -> None:
        self._turns = deque(sorted(clients))
        self._fold = fold
        self._room = room
        self._waiting: dict[str, Update | None] = {}
        self._on_disk: dict[str, Path] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def put(self, client: str, update: Update | None) -> None:
        """None stands for a client that will send nothing."""
        in_memory = sum(1 for name, waiting in self._waiting.items() if waiting and name not in self._on_disk)
        if update and client != self._turns[0] and in_memory >= self._room:
            update = self._set_aside(update)
        self._waiting[client] = update
        while self._turns and self._turns[0] in self._waiting:
            self._take_turn()

    def finish(self) -> None:
        """Stop waiting for those who have not replied."""
        while self._turns:
            self._take_turn()
        if self._scratch:
            self._scratch.cleanup()

    def _take_turn(self) -> None:
        client = self._turns.popleft()
        if update := self._waiting.pop(client, None):
            if path := self._on_disk.pop(client, None):
                update = replace(update, records=load_groups(path)[0])
                path.unlink()
            self._fold(update)

    def _set_aside(self, update: Update) -> Update:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="fedshift-replies-")
        path = self._on_disk[update.client] = Path(self._scratch.name, uuid.uuid4().hex)
        save_groups(path, update.records)
        return replace(update, records={})


def dispatch_order(images: dict[str, int], block: int) -> list[str]:
    """Name order, so that few replies wait. Within a block the largest is first, so that no long job starts last."""
    ranks = {name: rank for rank, name in enumerate(sorted(images))}
    return sorted(images, key=lambda name: (ranks[name] // block, -images[name], name))
