"""A Flower Grid that runs the ClientApp in worker processes on this machine."""

from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import torch
from flwr.app import Context, Message

from fedshift.client_app.app import app
from fedshift.common.errors import RunError
from fedshift.common.flower.pooled_grid import RETRIES, PooledGrid
from fedshift.launch.forking import FORKS, write_output_to


class ProcessGrid(PooledGrid):
    """The workers are dealt to the `cards` in turn. What they print goes to `log`, if there is one."""

    def __init__(self, workers: int, cards: int, log: Path | None) -> None:
        super().__init__(workers)
        self._workers = [_Worker(place % cards if cards else None, log) for place in range(workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def close(self) -> None:
        """End the workers, also one that is still busy with a message that nobody waits for."""
        self._senders.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.dismiss()

    def _ask_a_worker(self, message: Message, context: Context) -> Message:
        worker = self._idle.get()
        try:
            return worker.ask(message, context)
        finally:
            self._idle.put(worker)


class _Worker:
    """A process that is replaced when it dies."""

    def __init__(self, card: int | None, log: Path | None) -> None:
        self._card = card
        self._log = log
        self._is_dismissed = False
        self._start()

    def ask(self, message: Message, context: Context) -> Message:
        for _ in range(1 + RETRIES):
            with suppress(EOFError, OSError):
                self._connection.send((message, context))
                return self._connection.recv()
            self._process.kill()
            self._process.join()
            status = self._process.exitcode
            if self._is_dismissed:
                break
            self._start()
        raise RunError(f"it died with status {status}. If memory ran out, lower workers or batch-size.")

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._process.kill()

    def _start(self) -> None:
        self._connection, theirs = FORKS.Pipe()
        self._process = FORKS.Process(target=_work, args=(theirs, self._card, self._log))
        with theirs:
            self._process.start()


def _work(connection: Connection, card: int | None, log: Path | None) -> None:
    write_output_to(log)
    if card is not None:
        torch.cuda.set_device(card)
    with suppress(EOFError, ConnectionError):  # The server has gone.
        while True:
            message, context = connection.recv()
            connection.send(app(message, context))
