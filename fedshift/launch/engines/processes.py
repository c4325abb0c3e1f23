"""A Flower Grid that runs the ClientApp in worker processes on this machine."""

from collections.abc import Iterable
from contextlib import suppress
from ctypes import c_int64
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil
import torch
from flwr.app import Context, Message

from fedshift.client_app.app import app
from fedshift.common.errors import RunError
from fedshift.common.flower.pooled_grid import RETRIES, PooledGrid
from fedshift.common.protocol.activity import activity
from fedshift.launch.engines.cluster import Pool
from fedshift.launch.engines.forking import FORKS, write_output_to
from fedshift.launch.engines.sharing import Sharing, Work


class ProcessGrid(PooledGrid):
    """The workers are dealt to the pool's GPUs in turn. What they print goes to `log`, if there is one."""

    longest_pull = 0.05  # seconds; the cores are shared out anew at each

    def __init__(self, pool: Pool) -> None:
        self.log: Path | None = None
        count = pool.workers + pool.has_a_spare
        super().__init__(count)
        self._workers = [_Worker(place % pool.gpus if pool.gpus else None) for place in range(count)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._sharing = Sharing(pool.workers)
        self._last: Message | None = None

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        if messages := list(messages):
            self._last = messages[-1]
            self._sharing.more_to_come = True
        return super().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._sharing.balance()
        return super().pull_messages(message_ids)

    def is_idle(self) -> bool:
        return not self._replies

    def close(self) -> None:
        """End the workers, also one that is still busy with a message that nobody waits for."""
        self._senders.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.dismiss()

    def _ask_a_worker(self, message: Message, context: Context) -> Message:
        if message is self._last:
            self._last = None
            self._sharing.more_to_come = False
        order: dict[str, Any] = dict(message.content.config_records.get("config") or {})
        kind = message.metadata.message_type, order.get("stage")
        work = Work(kind, self.images.get(str(order.get("client")), 0), message.metadata.created_at)
        worker = self._idle.get()
        try:
            worker.count.value = 0
            with self._sharing.doing(worker, work):
                return worker.ask(message, context, self.log)
        finally:
            self._idle.put(worker)


class _Worker:
    """A process that is replaced when it dies."""

    def __init__(self, gpu: int | None) -> None:
        self.count = FORKS.RawValue(c_int64)  # in memory that it shares with us
        self._gpu = gpu
        self._is_dismissed = False
        self._start()

    @property
    def loaded(self) -> int:
        return self.count.value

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

    def suspend(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._handle.suspend()

    def resume(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._handle.resume()

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._process.kill()
        wait([self._process.sentinel], timeout=5)  # Its memory is then free for the next run's workers.

    def _start(self) -> None:
        self._connection, theirs = FORKS.Pipe()
        self._process = FORKS.Process(target=_work, args=(theirs, self.count, self._gpu))
        with theirs:
            self._process.start()
        self._handle = psutil.Process(self._process.pid)


def _work(connection: Connection, count: c_int64, gpu: int | None) -> None:
    def add(images: int) -> None:
        count.value += images

    activity.on_advance = add
    if gpu is not None:
        torch.cuda.set_device(gpu)
    with suppress(EOFError, ConnectionError):  # The server has gone.
        while True:
            message, context, log = connection.recv()
            write_output_to(log)
            connection.send(app(message, context))
