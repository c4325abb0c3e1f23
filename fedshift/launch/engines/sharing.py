"""Making a stage's last clients end together, so that no core is idle while one of them trains alone.

There is one worker more than there are cores, and one of the busy workers is always suspended. They are ranked by the
images that they have to go. While messages are waiting, the middle one is suspended: the longest job must not fall
behind, and the shortest frees a worker for the next message. After that, the shortest is suspended.
"""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

_STALL = 1.0  # seconds without progress, after which the others may be waiting for a lock of the suspended worker


class Suspendable(Protocol):
    @property
    def loaded(self) -> int:
        """The images that it has gone through for its present message."""

    def suspend(self) -> None: ...

    def resume(self) -> None: ...


@dataclass(frozen=True)
class Work:
    """A message, as far as it tells how long a worker will take."""

    kind: Hashable
    images: int  # that the client holds for it
    written_at: float


class Sharing:
    def __init__(self, cores: int) -> None:
        self.more_to_come = False
        self._cores = cores
        self._lock = threading.RLock()
        self._busy: dict[Suspendable, Work] = {}
        self._suspended: Suspendable | None = None
        self._passes: dict[Hashable, float] = {}  # how often the last work of each kind went through its images
        self._progress = 0
        self._moved_at = time.monotonic()

    @contextmanager
    def doing(self, worker: Suspendable, work: Work) -> Iterator[None]:
        with self._lock:
            self._busy[worker] = work
            self._moved_at = time.monotonic()
            self.balance()
        try:
            yield
        finally:
            with self._lock:
                del self._busy[worker]
                self._passes[work.kind] = worker.loaded / max(work.images, 1)
                self.balance()

    def balance(self) -> None:
        """To be called many times a second."""
        with self._lock:
            chosen = self._choose()
            if chosen is not self._suspended:
                if chosen:
                    chosen.suspend()
                if self._suspended:
                    self._suspended.resume()
                self._suspended = chosen

    def _choose(self) -> Suspendable | None:
        if len(self._busy) <= self._cores or self._has_stalled():
            return None
        if any(work.kind not in self._passes for work in self._busy.values()):  # They cannot be ranked yet.
            return max(self._busy, key=lambda worker: self._busy[worker].written_at)
        ranked = sorted(self._busy, key=self._images_to_go)
        return ranked[len(ranked) // 2 if self.more_to_come else 0]

    def _images_to_go(self, worker: Suspendable) -> float:
        work = self._busy[worker]
        return work.images * self._passes[work.kind] - worker.loaded

    def _has_stalled(self) -> bool:
        progress = sum(worker.loaded for worker in self._busy)
        if progress != self._progress:
            self._progress = progress
            self._moved_at = time.monotonic()
        return time.monotonic() - self._moved_at > _STALL
