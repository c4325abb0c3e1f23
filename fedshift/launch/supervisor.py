"""Running simulations in a process session of their own, and ending all of that session afterwards.

`fedshift run` itself stays small and never imports torch, so it is always able to answer Ctrl-C.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import TextIO

from fedshift.common.config.request import Request
from fedshift.common.errors import RunError, UserError
from fedshift.common.results.results_file import mark_ended
from fedshift.common.storage.run_folder import RunFolder
from fedshift.launch import sessions
from fedshift.launch.environment import environment_for

OWNED_FILE = "owned-folder"  # The child names its run folder here, while the folder is its own.

# It waits for our end of its pipe to close, kills the server, and becomes this module. A shell starts at no cost.
_WATCHDOG = 'read nothing; kill -KILL "$0" 2>/dev/null; exec "$@"'


class Supervisor:
    """It makes runs one after another. They share a child, and so its start-up, for as long as that is fit for more."""

    def __init__(self) -> None:
        self._child: _Child | None = None

    def run(self, request: Request, output: TextIO | None) -> None:
        """Start the run, and wait for it. What it prints is copied to `output`, if there is one."""
        if output is None:
            self.start(request)
        else:
            with tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="replace", prefix="fedshift-") as log:
                self.start(request, Path(log.name))
                while not self.has_ended(patience=0.1):
                    print(log.read(), end="", file=output, flush=True)
                print(log.read(), end="", file=output, flush=True)
        self.wait()

    def start(self, request: Request, log: Path | None = None) -> None:
        """What the run prints is appended to `log`, if there is one."""
        environment = environment_for(request)
        if self._child and (self._child.environment != environment or self._child.process.poll() is not None):
            self.close()
        self._child = self._child or _Child(environment)
        self._child.connection.send_bytes(json.dumps([request.to_json(), log], default=str).encode())

    def has_ended(self, patience: float = 0) -> bool:
        return self._child is None or self._child.connection.poll(patience)

    def wait(self) -> None:
        """Return when the run has completed, or raise why it has not."""
        assert self._child
        try:
            outcome, reason = json.loads(self._child.connection.recv_bytes())
        except (EOFError, ConnectionError):
            outcome = "failed"
            reason = (
                f"The simulation died with status {self._child.process.wait()}. "
                "If memory ran out, lower workers or batch-size, and use --resume."
            )
        if outcome != "ready":
            self.close("failed", reason)
        if reason:
            raise UserError(reason) if outcome == "refused" else RunError(reason)

    def close(self, status: str = "stopped", reason: str = "interrupted") -> None:
        """End the child. A run that is still under way is marked with `status`."""
        if self._child:
            with _undisturbed():
                self._child.end(status, reason)
            self._child = None


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A second Ctrl-C must not cut the end short, so it waits."""
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


class _Child:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        # Sockets go in here, and the path of a socket is limited to about 100 bytes.
        parent = None if len(tempfile.gettempdir()) < 16 else "/tmp"
        self._scratch = Path(tempfile.mkdtemp(prefix="fedshift-", dir=parent))
        environment = environment | {"FLWR_HOME": str(self._scratch / "flwr")}
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedshift.launch.simulation", self._scratch, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        session = self.process.pid
        sessions.OWN.add(session)
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(session), sys.executable, "-P", "-m", __name__, self._scratch, str(session)],
            env=environment,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def end(self, status: str, reason: str) -> None:
        self.process.kill()  # The server goes first, so that it cannot save a round whose workers were cut off.
        sessions.end_session(self.process.pid)
        self._watchdog.kill()
        self._watchdog.communicate()
        self.process.wait()
        self.connection.close()
        _clear_up(self._scratch, status, reason)


def _clear_up(scratch: Path, status: str, reason: str) -> None:
    try:
        if (scratch / OWNED_FILE).exists():
            _mark_unless_resumed(Path(os.fsdecode((scratch / OWNED_FILE).read_bytes())), status, reason)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _mark_unless_resumed(folder: Path, status: str, reason: str) -> None:
    """Another command may have taken the folder since ours died. The status is then that command's."""
    if folder.is_dir():
        with suppress(UserError), RunFolder(folder).claimed(resume=True):
            mark_ended(folder, status, reason)


if __name__ == "__main__":  # The supervisor has been killed, and its watchdog clears up in its place.
    sessions.end_session(int(sys.argv[2]))
    _clear_up(Path(sys.argv[1]), "stopped", "the command that started it was killed")
