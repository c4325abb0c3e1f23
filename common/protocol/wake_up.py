"""How a run tells a real site that a message is waiting, or that it has given one up.

The run leaves a file beside the site's heartbeat. The site waits at the status server, which spares the SuperLink.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedshift.common.protocol.site_messages import HEARTBEATS_VARIABLE
from fedshift.common.storage.files import write_atomically

_LONGEST_WAIT = 3  # seconds, after which the site looks for messages anyway
_LOOK_EVERY = 0.05
_REMEMBERED = 20  # messages


def wake_up(sites: Iterable[str]) -> None:
    if HEARTBEATS_VARIABLE not in os.environ:
        return
    for site in sites:
        with suppress(OSError):
            _wake_up_file(Path(os.environ[HEARTBEATS_VARIABLE]), site).touch()


def await_wake_up(heartbeats: Path, site: str) -> None:
    file = _wake_up_file(heartbeats, site)
    deadline = time.monotonic() + _LONGEST_WAIT
    while not file.exists():
        if time.monotonic() > deadline:
            return
        time.sleep(_LOOK_EVERY)
    file.unlink(missing_ok=True)


def give_up(site: str, message: str) -> None:
    if HEARTBEATS_VARIABLE in os.environ:
        heartbeats = Path(os.environ[HEARTBEATS_VARIABLE])
        with suppress(OSError):
            write_atomically(
                heartbeats / f"{site}.given-up", " ".join([message, *given_up(heartbeats, site)][:_REMEMBERED]).encode()
            )


def given_up(heartbeats: Path, site: str) -> list[str]:
    file = heartbeats / f"{site}.given-up"
    return file.read_text().split() if file.exists() else []


def _wake_up_file(heartbeats: Path, site: str) -> Path:
    return heartbeats / f"{site}.wake-up"
