"""How a run tells a real site that a message is waiting, so that idle sites need not keep the SuperLink busy.

The run leaves a file beside the site's notes. The site waits at the desk, which takes the file away.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedshift.common.sites import NOTES_VARIABLE

_LONGEST_WAIT = 3  # seconds, after which the site looks for messages anyway
_LOOK_EVERY = 0.05


def ring(sites: Iterable[str]) -> None:
    if NOTES_VARIABLE not in os.environ:
        return
    for site in sites:
        with suppress(OSError):
            _bell(Path(os.environ[NOTES_VARIABLE]), site).touch()


def await_ring(notes: Path, site: str) -> None:
    bell = _bell(notes, site)
    deadline = time.monotonic() + _LONGEST_WAIT
    while not bell.exists():
        if time.monotonic() > deadline:
            return
        time.sleep(_LOOK_EVERY)
    bell.unlink(missing_ok=True)


def _bell(notes: Path, site: str) -> Path:
    return notes / f"{site}.bell"
