"""A site enrols at the status server, learns the others' keys there, and waits until a run has a message for it."""

from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedshift.common.protocol import wake_up
from fedshift.common.protocol.site_messages import HEARTBEATS_VARIABLE, Heartbeat, Welcome
from fedshift.deploy.operator import bundles
from fedshift.deploy.server import status_server
from fedshift.deploy.server.registry import Registry
from fedshift.deploy.site.site_bundle import SiteBundle
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.messaging.exchange import Pace, exchange, no_fault


class Visitor:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port

    def bundle(self, site, state="state"):
        bundle = SiteBundle.read(self.folder / "deployment/sites" / site, self.folder, self.folder / state / site)
        bundle.node.keyring.make_key()
        return bundle

    def tell(self, heartbeat, owner):
        content = heartbeat.model_dump_json().encode()
        headers = {status_server.SIGNATURE: status_server.sign(content, owner.node.keyring.key())}
        return httpx.post(f"http://127.0.0.1:{self.port}", content=content, headers=headers, timeout=60)

    def enrol(self, site, state="state", **changes):
        bundle = self.bundle(site, state)
        return self.tell(bundle.heartbeat().model_copy(update=changes), bundle)

    def wait(self, site, owner):
        return self.tell(Heartbeat.of(site).model_copy(update={"waits": True}), self.bundle(owner)).status_code


@pytest.fixture
def visitor(tmp_path, monkeypatch):
    """`a` and `b` have enrolled, and `c` has not."""
    bundles.create(tmp_path / "deployment", "localhost", 8443, ["a", "b", "c"])
    monkeypatch.setenv(HEARTBEATS_VARIABLE, str(tmp_path / "notes"))
    monkeypatch.setattr(wake_up, "_LONGEST_WAIT", 120)
    with status_server.open_status_server(
        Registry(tmp_path / "deployment/server", tmp_path), tmp_path / "notes", lambda: None
    ) as port:
        visitor = Visitor(tmp_path, port)
        assert [visitor.enrol(site).status_code for site in "ab"] == [status_server.WELCOME] * 2
        yield visitor


def send_to(site):
    grid = InlineGrid()
    message = Message(RecordDict({"config": ConfigRecord({"client": site})}), 2, "query")
    exchange(grid, [message], no_fault, Pace(timeout=0, poll=0, in_flight=1), None)


def test_an_invitation_takes_one_key(visitor):
    assert visitor.enrol("a").status_code == status_server.WELCOME
    assert visitor.enrol("a", state="another").status_code == status_server.INVITATION_USED


def test_an_invitation_is_for_one_site(visitor):
    assert (
        visitor.enrol("c", invitation=visitor.bundle("a").heartbeat().invitation).status_code == status_server.UNKNOWN
    )


def test_nobody_enrols_a_key_that_is_not_theirs(visitor):
    assert visitor.enrol("c", key=visitor.bundle("a").heartbeat().key).status_code == status_server.UNKNOWN


def test_asking_about_an_invitation_neither_uses_it_nor_shows_the_keys(visitor):
    answer = visitor.enrol("c", key="")
    assert (answer.status_code, Welcome.model_validate_json(answer.content).peers) == (status_server.INVITED, None)
    assert visitor.enrol("c").status_code == status_server.WELCOME


def test_the_sites_learn_of_additions_and_revocations(visitor):
    def peers():
        return list(Welcome.model_validate_json(visitor.enrol("a").content).peers)

    assert peers() == ["a", "b"]
    visitor.enrol("c")
    bundles.revoke(visitor.folder / "deployment", "b")
    assert peers() == ["a", "c"]
    assert visitor.enrol("b").status_code == status_server.UNKNOWN


def test_a_site_with_a_budget_cannot_come_back_with_an_empty_state(visitor):
    bundle = visitor.bundle("a")
    statuses = [
        visitor.tell(bundle.heartbeat().model_copy(update={"state": state}), bundle).status_code for state in "121"
    ]
    assert statuses == [status_server.WELCOME, status_server.OTHER_STATE, status_server.WELCOME]


def test_a_site_is_told_what_was_given_up(visitor):
    wake_up.give_up("a", "first")
    wake_up.give_up("b", "second")
    assert Welcome.model_validate_json(visitor.enrol("a").content).given_up == ("first",)


def test_each_message_wakes_its_own_site_once(visitor):
    send_to("a")
    assert visitor.wait("a", "a") == 200
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(visitor.wait, "a", "a")
        send_to("b")
        woke_early = wait([waiting], timeout=0.5).done
        send_to("a")
        assert waiting.result() == 200
    assert not woke_early


def test_a_site_cannot_take_the_ring_of_another(visitor):
    send_to("a")
    assert (visitor.wait("a", "b"), visitor.wait("a", "a")) == (401, 200)


def test_without_a_ring_the_wait_ends_anyway(visitor, monkeypatch):
    monkeypatch.setattr(wake_up, "_LONGEST_WAIT", 0)
    assert visitor.wait("a", "a") == 200
