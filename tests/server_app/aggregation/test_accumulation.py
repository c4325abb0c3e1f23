"""Sums and means are accumulated as replies arrive, to the same bits in any order."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedshift.common.errors import UserError
from fedshift.common.method import Client, IncrementalMethod, Sent, Server, Stage, Update
from fedshift.common.method.reduction import Reducer
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.aggregation import aggregator
from fedshift.server_app.aggregation.name_order import InOrder, dispatch_order
from tests.support.helpers import same


def declared(reduce):
    return Sent("numbers", reduce=reduce, like=lambda server, client: {})


def test_each_reduction_by_hand():
    reducer = Reducer({kind: declared(kind) for kind in ("sum", "mean", "equal-mean", "gather")})
    for name, examples, value in [("a", 1, 2), ("b", 3, 6)]:
        record = {"x": torch.tensor(float(value)), "n": torch.tensor(value)}
        reducer.add(Update(name, examples, dict.fromkeys(("sum", "mean", "equal-mean", "gather"), record)))
    replies = reducer.replies()
    totals = {kind: (float(record["x"]), int(record["n"])) for kind, record in replies.totals.items()}
    assert totals == {"sum": (8, 8), "mean": (5, 6), "equal-mean": (4, 6)}
    assert [(update.client, list(update.records)) for update in replies.updates] == [
        ("a", ["gather"]),
        ("b", ["gather"]),
    ]


@given(st.permutations("abcdef"), st.integers(0, 3), st.sets(st.sampled_from("abcdef"), max_size=2))
def test_any_order_of_arrival_gives_the_sum_in_name_order(arrivals, room, silent):
    """With magnitudes so far apart, another order of additions gives other bits."""
    values = {name: torch.randn(50, dtype=torch.float64) * 10.0 ** (3 * n) for n, name in enumerate("adbecf")}
    reducer = Reducer({"s": declared("sum")})
    order = InOrder("abcdef", reducer.add, room)
    for name in arrivals:
        if name not in silent:
            order.put(name, Update(name, 1, {"s": {"x": values[name]}}))
    order.finish()
    assert torch.equal(reducer.replies().totals["s"]["x"], sum(values[n] for n in "abcdef" if n not in silent))


def test_replies_behind_a_slow_client_wait_on_disk():
    folded, alive = [], []
    order = InOrder(map(str, range(10)), lambda update: folded.append(int(update.records["s"]["x"])), room=2)
    for number in range(1, 10):
        alive.append(weakref.ref(tensor := torch.tensor(number)))
        order.put(str(number), Update(str(number), 1, {"s": {"x": tensor}}))
    del tensor
    gc.collect()
    assert (folded, sum(ref() is not None for ref in alive)) == ([], 2)
    order.put("0", None)
    assert folded == list(range(1, 10))


def test_the_largest_of_each_block_starts_first():
    assert dispatch_order({"e": 9, "a": 1, "b": 3, "c": 2, "d": 1}, block=3) == ["b", "c", "a", "e", "d"]


def test_a_server_holds_few_of_many_uploads(run, monkeypatch):
    uploads, most_alive, most_pending = [], [], []
    read, pull = aggregator.read_update, InlineGrid.pull_messages

    def watched(content):
        update = read(content)
        uploads.append(weakref.ref(update.records["statistics"]["gram"]))
        most_alive.append(sum(ref() is not None for ref in uploads))
        return update

    def reversed_and_counted(grid, ids):
        most_pending.append(len(ids))
        return pull(grid, list(ids)[::-1])

    settings = {"dataset": "demo", "domains": "plain", "clients": 60, "backbone": "random-conv", "min-shard": 0}
    plain = run("fedridge", settings | {"data": None, "clients": 1, "clients-per-round": 1})
    monkeypatch.setattr(aggregator, "read_update", watched)
    monkeypatch.setattr(InlineGrid, "pull_messages", reversed_and_counted)
    assert same(plain.weights, run("fedridge", settings | {"data": None}).weights)
    assert len(uploads) == 60
    assert max(most_alive) <= 11
    assert max(most_pending) == 10


COUNTS = Sent("class counts", reduce="sum", like=lambda server, client: {"n": torch.zeros(4, dtype=torch.int64)})


class CountingClient(Client):
    def count(self):
        return Update(self.name, len(self.data), {"counts": {"n": self.data.labels.bincount(minlength=4)}})


class CountingServer(Server):
    declared_stages = (Stage("count", "sampled", send_weights=False, returns={"counts": COUNTS}),)

    def finish_stage(self, replies):
        return self.weights | {"classifier.bias": replies.totals["counts"]["n"].float()}


class Counting(IncrementalMethod):
    server, client = CountingServer, CountingClient


class UndeclaredServer(Server):
    def stages(self):
        return list(CountingServer.declared_stages)


class Undeclared(Counting):
    server = UndeclaredServer


class Careless(Counting):
    class client(Counting.client):
        def count(self):
            return self.update(**super().count().records)


class Forgetful(Counting):
    client = Client


def test_a_stage_that_returns_no_weights_sends_none(run):
    careful, careless = (run(f"{__name__}:{name}", {"scenario": "cross-silo"}) for name in ("Counting", "Careless"))
    assert careless.results["bytes_up"] == careful.results["bytes_up"]


def test_a_stage_that_the_client_half_lacks_is_refused_at_the_start(run):
    with pytest.raises(UserError, match="has no method of that name"):
        run(f"{__name__}:Forgetful")


def test_a_declared_record_needs_no_second_declaration(run):
    assert list(Counting.sends) == ["counts"]
    assert run(f"{__name__}:Counting", {"scenario": "cross-silo"}).weights["classifier.bias"].sum() == 3 * 19
    with pytest.raises(UserError, match="must be in `declared_stages`"):
        run(f"{__name__}:Undeclared")
    with pytest.raises(ValueError, match="needs `like`"):
        Stage("count", "sampled", returns={"counts": Sent("counts", reduce="sum")})
