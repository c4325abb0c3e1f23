"""Timing programs in short turns, so that a machine whose speed drifts treats them all alike."""

import math
import os
import random
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from scipy import stats

_TURN = 0.4  # seconds
_LONGEST_ROUND = 1800


class Contender:
    """A program that writes a byte to the pipe in SPEED_MARKS after each round. It runs only during its turns."""

    def __init__(self, command: list[Any], environment: dict[str, str], home: Path) -> None:
        self.seconds = 0.0
        self._command = command
        self._home = home
        self._pipe = str(home / "marks")
        self._environment = environment | {"SPEED_MARKS": self._pipe, "SPT_NOENV": "1"}  # Ray then leaves it readable.
        self._known: list[psutil.Process] = []
        self._stopped: list[psutil.Process] = []
        os.mkfifo(self._pipe)
        self._marks = os.open(self._pipe, os.O_RDWR)

    def start(self) -> float:
        """The seconds from its launch to the end of its first round."""
        began = time.monotonic()
        with (self._home / "log").open("w") as log:
            self._launched = subprocess.Popen(
                self._command, env=self._environment, cwd=self._home, stdout=log, stderr=log
            )
        while not self._has_marked(1):
            self._check(time.monotonic() - began)
        self._suspend()
        return time.monotonic() - began

    def take_a_turn(self) -> bool:
        """Whether its round has ended. The turn is added to `seconds`."""
        began = time.monotonic()
        _tell(self._stopped[::-1], "resume")
        has_ended = self._has_marked(_TURN)
        self.seconds += self._suspend() - began
        self._check(self.seconds)
        return has_ended

    def close(self) -> None:
        _tell(self._find_processes(), "kill")
        os.close(self._marks)

    def _suspend(self) -> float:
        """Return when the processes known so far stood still."""
        self._stopped = _stop(self._known)
        ended = time.monotonic()
        found = self._find_processes()
        self._stopped += _stop([process for process in found if process not in self._known])
        self._known = found
        return ended

    def _has_marked(self, patience: float) -> bool:
        return bool(select.select([self._marks], [], [], patience)[0] and os.read(self._marks, 1))

    def _find_processes(self) -> list[psutil.Process]:
        """By their environment, since `flwr run` starts a daemon that is not its child."""
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("SPEED_MARKS") == self._pipe]

    def _check(self, seconds: float) -> None:
        log = (self._home / "log").read_text()
        if self._launched.poll() or "Traceback" in log or seconds > _LONGEST_ROUND:
            sys.exit(f"{self._command} failed:\n{log}")


def _tell(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def _stop(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Suspend those that run, and return them."""
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_STOPPED:
                process.suspend()
                running.append(process)
    return running


def time_a_round(contenders: dict[str, Contender], rng: random.Random) -> dict[str, float]:
    """The seconds that each needs for its next round."""
    for contender in contenders.values():
        contender.seconds = 0
    busy = rng.sample(list(contenders), len(contenders))
    while busy:
        busy = [name for name in busy if not contenders[name].take_a_turn()]
    return {name: contender.seconds for name, contender in contenders.items()}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The geometric mean of paired ratios, with its 95% t-interval."""
    logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
    mean = fmean(logs)
    if len(logs) < 2:
        return f"{math.exp(mean):.2f}"
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return f"{math.exp(mean):.2f} ({math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f})"
