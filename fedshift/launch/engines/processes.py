"""A Flower Grid that runs the ClientApp in worker processes on this machine."""

from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import SimpleQueue

import torch
from flwr.app import Context, Message

from fedshift.client_app.worker import answer_in_a_worker
from fedshift.common.errors import RunError
from fedshift.common.flower.pooled_grid import RETRIES, PooledGrid
from fedshift.common.training.devices import usable_gpus
from fedshift.launch.engines.cluster import Pool
from fedshift.launch.engines.forking import FORKS, write_output_to


class ProcessGrid(PooledGrid):
    """The workers are dealt to the pool's GPUs in turn. What they print goes to `log`, if there is one."""

    def __init__(self, pool: Pool) -> None:
        self.log: Path | None = None
        super().__init__(pool.workers)
        gpus = usable_gpus() if pool.gpus else []
        self._workers = [_Worker(gpus[place % pool.gpus] if pool.gpus else None) for place in range(pool.workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def is_idle(self) -> bool:
        return not self._replies

    def close(self) -> None:
        """End the workers, also one that is still busy with a message that nobody waits for."""
        self._senders.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.dismiss()

    def _ask_a_worker(self, message: Message, context: Context) -> Message:
        worker = self._idle.get()
        try:
            return worker.ask(message, context, self.log)
        finally:
            self._idle.put(worker)


class _Worker:
    """A process that is replaced when it dies."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._is_dismissed = False
        self._start()

    def ask(self, message: Message, context: Context, log: Path | None) -> Message:
        for _ in range(1 + RETRIES):
            with suppress(EOFError, OSError):
                self._connection.send((message, context, log))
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
        wait([self._process.sentinel], timeout=5)  # Its memory is then free for the next run's workers.

    def _start(self) -> None:
        self._connection, theirs = FORKS.Pipe()
        self._process = FORKS.Process(target=_work, args=(theirs, self._gpu))
        with theirs:
            self._process.start()


def _work(connection: Connection, gpu: int | None) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)
    with suppress(EOFError, ConnectionError):  # The server has gone.
        while True:
            message, context, log = connection.recv()
            write_output_to(log)
            connection.send(answer_in_a_worker(message, context))
