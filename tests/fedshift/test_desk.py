"""A site waits at the desk until a run has a message for it."""

from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedshift.common import bell
from fedshift.common.privacy.keys import read_private_key
from fedshift.common.sites import NOTES_VARIABLE, Note
from fedshift.deploy import bundles, desk
from fedshift.launch.inline import InlineGrid
from fedshift.server_app.exchange import Pace, exchange, no_fault


@pytest.fixture
def visit(tmp_path, monkeypatch):
    """Wait at the desk as `site`, with the key of `owner`, and return the status."""
    deployment = tmp_path / "deployment"
    bundles.create(deployment, "localhost", 8443, ["a", "b"], strict=False)
    monkeypatch.setenv(NOTES_VARIABLE, str(tmp_path / "notes"))
    monkeypatch.setattr(bell, "_LONGEST_WAIT", 120)

    def visit(site, owner):
        note = Note.of(site).model_copy(update={"waits": True}).model_dump_json().encode()
        headers = {desk.SIGNATURE: desk.sign(note, read_private_key(deployment / "sites" / owner / "site.key"))}
        return httpx.post(f"http://127.0.0.1:{port}", content=note, headers=headers, timeout=60).status_code

    with desk.open_desk(deployment / "server", tmp_path / "notes") as port:
        yield visit


def send_to(site):
    grid = InlineGrid()
    message = Message(RecordDict({"config": ConfigRecord({"client": site})}), 2, "query")
    exchange(grid, [message], no_fault, Pace(timeout=0, poll=0, in_flight=1), None)


def test_each_message_wakes_its_own_site_once(visit):
    send_to("a")
    assert visit("a", "a") == 200
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(visit, "a", "a")
        send_to("b")
        woke_early = wait([waiting], timeout=0.5).done
        send_to("a")
        assert waiting.result() == 200 and not woke_early


def test_a_site_cannot_take_the_ring_of_another(visit):
    send_to("a")
    assert (visit("a", "b"), visit("a", "a")) == (401, 200)


def test_without_a_ring_the_wait_ends_anyway(visit, monkeypatch):
    monkeypatch.setattr(bell, "_LONGEST_WAIT", 0)
    assert visit("a", "a") == 200
