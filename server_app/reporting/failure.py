"""`flwr run` exits with 0 whatever happens, so a run that fails says so in results.json, however early it fails."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

from fedshift.common.config.request import LEFTOVERS
from fedshift.common.errors import UserError
from fedshift.common.results.results_file import RESULTS_FILE, mark_ended, read_results, write_results
from fedshift.common.storage.files import make_private
from fedshift.server_app.reporting.observer import Observer

_BEFORE_TRAINING = "before_training"  # a key of results.json


class FailureReport:
    """It never writes into a folder that held anything else, but for the run that is being resumed."""

    def __init__(self, out: Path | None, resume: bool, observer: Observer) -> None:
        self.out = out or Path.cwd() / "runs" / f"failed-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._observer = observer
        self._resume = resume
        self._is_written = False
        with suppress(UserError, OSError):
            if self._contents() == {RESULTS_FILE} and read_results(self.out).get(_BEFORE_TRAINING):
                (self.out / RESULTS_FILE).unlink()  # The same command can then be tried again.
        self._is_ours = not self._contents()

    def write(self, status: str, reason: str) -> None:
        """Only the first call counts, and a run that has ended keeps its status."""
        if self._is_written:
            return
        self._is_written = True
        with suppress(UserError, OSError):  # The first error is the one to tell.
            if self._is_ours and not (self.out / RESULTS_FILE).exists():
                make_private(self.out)
                write_results(self.out, {"status": status, "reason": reason, _BEFORE_TRAINING: True})
                self._observer.say(f"Run folder: {self.out}")
            elif self._is_ours or (self._resume and status == "stopped"):
                mark_ended(self.out, status, reason)

    def _contents(self) -> set[str]:
        return {path.name for path in self.out.glob("*")} - LEFTOVERS
