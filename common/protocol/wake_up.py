"""How a run tells a real site that a message is waiting, or that it has given one up.

The run leaves a file beside the site's notes. The site waits at the desk, so it need not keep the SuperLink busy.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedshift.common.protocol.site_messages import NOTES_VARIABLE
from fedshift.common.storage.files import write_atomically

_LONGEST_WAIT = 3  # seconds, after which the site looks for messages anyway
_LOOK_EVERY = 0.05
_REMEMBERED = 20  # messages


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


def give_up(site: str, message: str) -> None:
    if NOTES_VARIABLE in os.environ:
        notes = Path(os.environ[NOTES_VARIABLE])
        with suppress(OSError):
            write_atomically(
                notes / f"{site}.given-up", " ".join([message, *given_up(notes, site)][:_REMEMBERED]).encode()
            )


def given_up(notes: Path, site: str) -> list[str]:
    file = notes / f"{site}.given-up"
    return file.read_text().split() if file.exists() else []


def _bell(notes: Path, site: str) -> Path:
    return notes / f"{site}.bell"
