"""Writing a round's files while the next round trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Saver:
    """One save is under way at a time. Its error is raised by the next `wait`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def start(self, save: Callable[[], None]) -> None:
        """Call it after `wait`. `save` must read nothing that the next round changes."""
        self._pending = self._thread.submit(save)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def close(self) -> None:
        """Let a save that is under way end, whether it succeeds or not."""
        self._thread.shutdown()
