"""What a run tells `deploy run` and `deploy status`. Flower has no channel for either, so they read files."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedshift.common.protocol.run_status import STATUS_FILE, RunStatus
from fedshift.common.storage.files import write_atomically
from fedshift.server_app.reporting.observer import Observer

_SAY_EVERY = 15  # seconds of waiting


class SubmittedObserver(Observer):
    """It keeps where the run stands in a file in `scratch`, and logs that too while a step takes long."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._file = scratch / STATUS_FILE
        self._round = "before the first round"
        self._said = 0.0

    def started(self, folder: Path, done: int, total: int) -> None:
        super().started(folder, done, total)
        self._next_round(done)

    def round_ended(self, row: dict[str, Any]) -> None:
        super().round_ended(row)
        self._next_round(row["round"])

    def waiting(self, step: str, since: float, sites: dict[str, str]) -> None:
        run_status = RunStatus(round=self._round, step=step, since=since, written=time.time(), sites=sites)
        with suppress(OSError):  # The command that made the folder may have gone.
            write_atomically(self._file, run_status.model_dump_json().encode())
        if time.time() - max(since, self._said) > _SAY_EVERY:
            self._said = time.time()
            self.say(f"{run_status.describe()}: {'; '.join(f'{name} {doing}' for name, doing in sites.items())}")

    def _next_round(self, done: int) -> None:
        self._round = f"round {done + 1}/{self.total}" if done < self.total else "after the last round"
