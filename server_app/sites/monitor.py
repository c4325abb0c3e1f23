"""What the real sites are doing while the server waits for them, from their heartbeats."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from fedshift.common.protocol.site_messages import HEARTBEATS_VARIABLE, IDLE, Heartbeat
from fedshift.common.protocol.wake_up import give_up
from fedshift.server_app.reporting.observer import Observer

_SILENT_AFTER = _STILL_AFTER = 15  # seconds, after which it is worth a mention
_LOST_AFTER = 10  # seconds for which a site has asked for messages in vain, while we wait for its reply
_LOOK_EVERY = 1


def latest_heartbeat(site: str) -> tuple[Heartbeat, float] | None:
    """A site's last heartbeat, and when it arrived."""
    if HEARTBEATS_VARIABLE not in os.environ:
        return None
    path = Path(os.environ[HEARTBEATS_VARIABLE], f"{site}.json")
    try:
        arrived = path.stat().st_mtime
        return Heartbeat.model_validate_json(path.read_bytes()), arrived
    except (OSError, ValidationError):
        return None


class SiteMonitor:
    """It follows one exchange, which is `step` of the run. A site may take any time, while it makes progress."""

    def __init__(self, observer: Observer, step: str, asked: Sequence[str], timeout: float) -> None:
        self._observer = observer
        self._step = step
        self._asked = sorted(asked)
        self._timeout = timeout
        self._began = time.time()
        self._looked = 0.0
        self._moved: dict[str, float] = {}  # by message, when its site last got further

    def look(self, pending: Mapping[str, str]) -> dict[str, str]:
        """Given the sites by the ids of their unanswered messages, say which messages are lost, and why."""
        if time.time() - self._looked < min(_LOOK_EVERY, self._timeout):
            return {}
        self._looked = time.time()
        doing = dict.fromkeys(self._asked, "has replied")
        lost = {}
        for key, site in pending.items():
            doing[site] = "has not replied yet"
            self._moved.setdefault(key, self._looked)
            if latest := latest_heartbeat(site):
                heartbeat, arrived = latest
                doing[site] = _describe(heartbeat, key, time.time() - arrived)
                if heartbeat.doing != IDLE:
                    self._moved[key] = max(self._moved[key], arrived - heartbeat.still_for)
                if min(heartbeat.idle_for, arrived - self._began) > _LOST_AFTER:
                    lost[key] = "it was restarted, or its link lost the message"
            if self._looked - self._moved[key] > self._timeout:
                lost[key] = f"no progress within round-timeout={self._timeout:g} s"
        for key in lost:
            give_up(pending[key], key)
        self._observer.waiting(self._step, self._began, doing)
        return lost


def _describe(heartbeat: Heartbeat, message: str, age: float) -> str:
    if heartbeat.doing == IDLE:
        text = "has not fetched its message yet"
    elif heartbeat.message != message:
        text = "is busy with an earlier message"
    else:
        text = f"is {heartbeat.doing}" + (f", {heartbeat.images:,} images so far" if heartbeat.images else "")
    if age > _SILENT_AFTER:
        return f"has not been heard from for {age:.0f} s"
    if heartbeat.doing != IDLE and heartbeat.still_for > _STILL_AFTER:
        return f"{text}; no progress for {heartbeat.still_for:.0f} s"
    return text
