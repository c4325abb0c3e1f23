"""A real site's time runs out only while it makes no progress."""

import os

import pytest

from fedshift.common.protocol.site_messages import HEARTBEATS_VARIABLE, IDLE, Heartbeat
from fedshift.common.protocol.wake_up import given_up
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.sites import monitor


@pytest.fixture
def look(tmp_path, monkeypatch):
    """At that second, after a note that arrived at `heard`."""
    monkeypatch.setenv(HEARTBEATS_VARIABLE, str(tmp_path))
    now = [1000.0]
    monkeypatch.setattr(monitor.time, "time", lambda: now[0])
    watching = monitor.SiteMonitor(Observer(), "training", ["a"], timeout=60)
    watching.look({"message": "a"})

    def look(second, heard=None, **said):
        now[0] = 1000 + second
        heartbeat = Heartbeat.of("a", message="message").model_copy(update={"doing": "training"} | said)
        (tmp_path / "a.json").write_text(heartbeat.model_dump_json())
        os.utime(tmp_path / "a.json", (0, 1000 + (heard or second)))
        return watching.look({"message": "a"})

    return look


def test_a_slow_site_may_take_far_longer_than_the_timeout(look):
    assert not any(look(second, still_for=30) for second in range(50, 5000, 50))


@pytest.mark.parametrize("said", [{"still_for": 70}, {"heard": 30}, {"doing": IDLE}])
def test_a_hung_silent_or_idle_site_is_given_up_and_told_so(look, tmp_path, said):
    assert look(100, **said) == {"message": "no progress within round-timeout=60 s"}
    assert given_up(tmp_path, "a") == ["message"]
