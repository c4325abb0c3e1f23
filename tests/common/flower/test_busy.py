"""Calls to a SuperLink whose database is locked, that is far away, or that has many runs."""

import httpx
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message, RecordDict
from flwr.proto.control_pb2 import ListRunsRequest, ListRunsResponse
from flwr.proto.fleet_pb2 import PushMessagesResponse
from flwr.proto.message_pb2 import PushObjectResponse
from flwr.proto.run_pb2 import Run
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.superlink.grid import HttpGrid

from fedshift.common.flower import busy
from fedshift.common.flower.control import Control
from fedshift.common.flower.fleet import Fleet
from fedshift.common.protocol.wire import pack
from fedshift.deploy.operator import bundles
from fedshift.launch.engines.inline import InlineGrid


@pytest.fixture
def statuses(monkeypatch):
    """What the SuperLink will answer, in order."""
    left = []
    monkeypatch.setattr(busy.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(httpx.Client, "send", lambda client, request: httpx.Response(left.pop(0), request=request))
    return left


@pytest.fixture
def authority(tmp_path):
    bundles.create(tmp_path / "deployment", "localhost", 9092, ["a"])
    return (tmp_path / "deployment/server/ca.crt").read_bytes()


@pytest.fixture
def fleet(authority):
    return Fleet("localhost:9092", authority, ec.generate_private_key(ec.SECP384R1()), on_trouble=pytest.fail)


def answer_with(monkeypatch, answer):
    def send(client, request):
        return httpx.Response(200, content=answer(request).SerializeToString(), request=request)

    monkeypatch.setattr(httpx.Client, "send", send)


def a_reply(weights=None):
    InlineGrid().push_messages([asked := Message(RecordDict(), 2, "train")])
    return Message(RecordDict({} if weights is None else {"weights": pack({"x": weights})}), reply_to=asked)


def test_a_site_repeats_a_call(fleet, statuses):
    statuses += [500, 500, 200]
    assert fleet.poll() is None
    assert not statuses


def test_a_piece_that_was_not_stored_is_sent_again(fleet, monkeypatch):
    answers = [PushMessagesResponse(objects_to_push=[(reply := a_reply()).content.object_id])]
    answers += [PushObjectResponse(stored=stored) for stored in (False, False, True)]
    monkeypatch.setattr(busy.time, "sleep", lambda seconds: None)
    answer_with(monkeypatch, lambda request: answers.pop(0))
    fleet.send(reply)
    assert not answers


def test_a_large_piece_goes_in_slices_and_gets_the_time_that_1_mbit_needs(fleet, monkeypatch):
    reply, requests = a_reply(torch.zeros(2**21)), []
    largest = max(get_all_nested_objects(reply).values(), key=lambda piece: len(piece.deflate()))
    answers = [PushMessagesResponse(objects_to_push=[largest.object_id]), PushObjectResponse(stored=True)]
    answer_with(monkeypatch, lambda request: requests.append(request) or answers.pop(0))
    fleet.send(reply)
    slices = list(requests[-1].stream)
    assert sum(map(len, slices)) == int(requests[-1].headers["Content-Length"]) > 5 * 2**20
    assert max(map(len, slices)) <= 2**16
    assert requests[-1].extensions["timeout"]["read"] > 5 * 2**20 * 8 / 1e6


def test_a_site_follows_no_redirect(fleet, monkeypatch):
    asked = []

    def redirect(transport, request):
        asked.append(request.url.host)
        return httpx.Response(307, headers={"Location": "https://elsewhere.invalid/"})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", redirect)
    with pytest.raises(httpx.HTTPStatusError):
        fleet.poll()
    assert asked == ["localhost"]


def test_the_operator_sees_every_page_of_runs(authority, monkeypatch):
    def page(request):
        asked = ListRunsRequest.FromString(request.content)
        numbers = range(450, 0, -1)[asked.skip : asked.skip + asked.limit]
        return ListRunsResponse(run_dict={n: Run(pending_at=f"{2000 + n}-01-01T00:00:00+00:00") for n in numbers})

    answer_with(monkeypatch, page)
    assert [run.id for run in Control("localhost:9092", authority, "token").runs()] == list(range(1, 451))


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
