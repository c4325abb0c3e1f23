"""The process in which a site answers the messages of one run.

It keeps the images' index, the backbone and whatever is on the GPU from one message to the next. It ends with the
run, and leaves nothing behind. The pipes to it carry only objects that the site's own processes have made.
"""

import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil
from flwr.app import Context, Message, RecordDict

from fedshift.common.protocol.activity import Activity, activity

_SLOW_IMPORTS = ("fedshift.client_app.app", "torch._dynamo", "timm")  # An optimiser imports the second.
_BUSY = 0.2  # seconds of computing within a second or more, which count as progress


class Worker:
    """It starts before its run is known, so that PyTorch is imported by then."""

    def __init__(self) -> None:
        self._messages, their_messages = Pipe()
        self._activities, their_activities = Pipe(duplex=False)
        theirs = [their_messages.fileno(), their_activities.fileno()]
        self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__, *map(str, theirs)], pass_fds=theirs)
        their_messages.close()
        their_activities.close()
        self._activity = Activity()
        self._computed = 0.0
        self._looked_at = self._busy_at = time.monotonic()

    def give(self, node_config: dict[str, Any], message: Message) -> None:
        self.activity()  # What it did before is of no interest.
        self._activity = Activity()
        self._messages.send((node_config, message))

    def reply(self, patience: float) -> Message | None:
        """Raises EOFError or ConnectionError if the process has died."""
        return self._messages.recv() if self._messages.poll(patience) else None

    def activity(self) -> Activity:
        while self._activities.poll():
            self._activity = self._activities.recv()
        self._note_computing()
        return replace(self._activity, moved_at=max(self._activity.moved_at, self._busy_at))

    def _note_computing(self) -> None:
        """A long step, such as a solve, goes through no images."""
        now = time.monotonic()
        if now - self._looked_at >= 1:
            with suppress(psutil.Error):
                computed = sum(psutil.Process(self._process.pid).cpu_times()[:2])
                if computed - self._computed > _BUSY:
                    self._busy_at = now
                self._computed = computed
            self._looked_at = now

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def end(self) -> int:
        """What it stores is written atomically, so it needs no notice."""
        self._process.kill()
        self._messages.close()
        self._activities.close()
        return self._process.wait()


def _report(activities: Connection) -> None:
    try:
        while True:
            activities.send(activity)
            time.sleep(0.5)
    finally:
        os._exit(1)  # The site has gone.


def _answer(messages: Connection) -> None:
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    from fedshift.client_app.worker import answer_in_a_worker

    while True:
        node_config, message = messages.recv()
        reply = answer_in_a_worker(
            message, Context(message.metadata.run_id, message.metadata.dst_node_id, node_config, RecordDict(), {})
        )
        messages.send(reply)
        del message, reply
        activity.begin("starting")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the site too, which ends this process.
    threading.Thread(target=_report, args=[Connection(int(sys.argv[2]))], daemon=True).start()
    try:
        _answer(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(1)
