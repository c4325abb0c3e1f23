"""Pausing and ending all the processes of a session that we started."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

OWN: set[int] = set()  # the sessions that this process has started, and not yet ended


@contextmanager
def pausing_on_ctrl_z() -> Iterator[None]:
    """The terminal stops only this process, since the others are in sessions of their own."""

    def pause(*_: object) -> None:
        _signal_own(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        _signal_own(signal.SIGCONT)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, pause))
        yield


def end_session(session: int) -> None:
    """Checkpoints are atomic, so no process needs notice."""
    deadline = time.monotonic() + 10
    while _signal(session, signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(0.02)
    OWN.discard(session)


def _signal_own(number: int) -> None:
    for session in OWN:
        _signal(session, number)


def _signal(session: int, number: int) -> int:
    """How many processes the session has."""
    members = _members(session)
    for process in members:
        with suppress(psutil.Error):
            process.send_signal(number)
    return len(members)


def _members(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                members += [process, *process.children(recursive=True)]
    return members
