"""A SuperLink whose database is locked answers with status 500."""

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.superlink.grid import HttpGrid

from fedshift.common.flower import busy
from fedshift.common.flower.fleet import Fleet
from fedshift.deploy import bundles


@pytest.fixture
def statuses(monkeypatch):
    """What the SuperLink will answer, in order."""
    left = []
    monkeypatch.setattr(busy.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(httpx.Client, "send", lambda client, request: httpx.Response(left.pop(0), request=request))
    return left


@pytest.fixture
def fleet(tmp_path):
    bundles.create(tmp_path / "deployment", "localhost", 9092, ["a"], strict=False)
    authority = (tmp_path / "deployment/server/ca.crt").read_bytes()
    return Fleet("localhost:9092", authority, ec.generate_private_key(ec.SECP384R1()), on_trouble=pytest.fail)


def test_a_site_repeats_a_call(fleet, statuses):
    statuses += [500, 500, 200]
    assert fleet.poll() is None and not statuses


def test_the_server_repeats_a_call_but_not_for_ever(statuses):
    grid = HttpGrid("localhost:9092", insecure=True, token="token")
    busy.make_patient(grid)
    statuses += [500, 200]
    assert not list(grid.get_nodes())
    statuses += [500] * 5
    with pytest.raises(httpx.HTTPStatusError):
        grid.get_nodes()


def test_a_site_gives_up_its_work_only_when_it_is_told_that_the_run_has_ended(fleet, statuses):
    """Otherwise its worker would be left with a reply that nobody takes, and block the next message."""
    statuses += [500] * 5
    assert fleet.is_running(1)
    statuses.append(403)
    assert not fleet.is_running(1)
