"""How a run tells its user what is happening."""

import time
from datetime import timedelta
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

from flwr.common import log

from fedshift.common.config.config import Config
from fedshift.common.method import Server
from fedshift.common.protocol.roster import Roster


class Observer:
    """Writes to Flower's log, which is what `flwr run --stream` shows."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def introduce(self, config: Config) -> None:
        """The data has been read, so the run's settings are complete."""

    def summarise(self, server: Server) -> None:
        server.summary()

    def tell_of_the_data(self, roster: Roster) -> None:
        account = roster.account
        if account.reading:
            self.say(account.reading)
        if account.passed_over and account.lost:
            self.warn(account.passed_over)
        elif account.passed_over:
            self.say(account.passed_over)
        for note in roster.notes:
            self.warn(note)

    def started(self, folder: Path, done: int, total: int) -> None:
        self.total = total
        self._first = done
        self._since = time.monotonic()
        self.say(f"Run folder: {folder}" + (f" (resuming after round {done} of {total})" if done else ""))

    def round_ended(self, row: dict[str, Any]) -> None:
        self.say(self.describe(row))

    def waiting(self, step: str, since: float, sites: dict[str, str]) -> None:
        """A deployed run has been at `step` from the time `since`, and this is what its sites are doing."""

    def describe(self, row: dict[str, Any]) -> str:
        done = row["round"]
        remaining = (time.monotonic() - self._since) / (done - self._first) * (self.total - done)
        parts = [f"round {done}/{self.total}", row["domain"]]
        parts += [f"{stage['name']} loss {stage['loss']:.3f}" for stage in row["stages"] if stage["loss"] is not None]
        if "pooled_accuracy" in row:
            parts.append(f"accuracy {row['pooled_accuracy']:.2f}")
        return "  ".join([*parts, f"ETA {timedelta(seconds=round(remaining))}"])

    def say(self, text: str) -> None:
        log(INFO, "%s", text)

    def warn(self, text: str) -> None:
        """Each warning is shown once, and kept for results.json."""
        if text not in self.warnings:
            self.warnings.append(text)
            self.show_warning(text)

    def show_warning(self, text: str) -> None:
        log(WARNING, "%s", text)


class Silent(Observer):
    def summarise(self, server: Server) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def show_warning(self, text: str) -> None:
        pass
