"""Flower's own strategies as server halves."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    FedProx,
    FedTrimmedAvg,
    FedYogi,
    Krum,
)

from fedshift.common.errors import UserError
from fedshift.common.method import IncrementalMethod, average, flower_server
from fedshift.common.protocol.wire import pack, unpack
from fedshift.launch.engines.inline import InlineGrid
from tests.support.helpers import Traffic, halves, raising_in_round, same

OPTIMISERS = {
    "FedAvgM": lambda: FedAvgM(server_momentum=0.9, server_learning_rate=0.7),
    "FedAdam": lambda: FedAdam(eta=0.01),
    "FedYogi": lambda: FedYogi(eta=0.01),
    "FedAdagrad": lambda: FedAdagrad(eta=0.01),
}
ROBUST = {
    "FedMedian": FedMedian,
    "FedTrimmedAvg": lambda: FedTrimmedAvg(beta=0.34),
    "Krum": lambda: Krum(num_malicious_nodes=1),
}
STOCK = OPTIMISERS | ROBUST
globals().update(
    {f"With{name}": type(name, (IncrementalMethod,), {"server": flower_server(make)}) for name, make in STOCK.items()}
)
SILOS = {"scenario": "cross-silo", "rounds": 4}


def method(name):
    return f"{__name__}:With{name}"


@pytest.mark.parametrize("name", STOCK)
def test_it_matches_one_long_lived_strategy_on_the_same_replies(run, name):
    finished = run(method(name), SILOS, intercept=(traffic := Traffic()))
    statistics = [key for key in finished.weights if "running" in key]
    kept_out = ("num_batches", *(("running", "tokeniser") if name in OPTIMISERS else ()))

    def arrays(weights):
        return ArrayRecord(
            {key: tensor for key, tensor in weights.items() if not any(word in key for word in kept_out)}
        )

    strategy, grid = STOCK[name](), InlineGrid(nodes=(2, 3, 4))
    for number in range(1, 5):
        exchanges = traffic.of(round=number)
        sent = strategy.configure_train(number, arrays(exchanges[0][1]["weights"]), ConfigRecord(), grid)
        uploads = [up["weights"] for _, _, up in exchanges]
        contents = [RecordDict({"arrays": arrays(up), "metrics": MetricRecord({"num-examples": 19})}) for up in uploads]
        replies = [Message(content, reply_to=message) for content, message in zip(contents, sent, strict=True)]
        expected = strategy.aggregate_train(number, replies)[0].to_torch_state_dict()
        ours = traffic.of(round=number + 1)[0][1]["weights"] if number < 4 else finished.weights
        assert same({key: tensor.float() for key, tensor in expected.items()}, ours)
        if name in OPTIMISERS:
            assert same({key: average(uploads)[key] for key in statistics}, ours)


class PowerCut(BaseException):
    pass


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam"])
def test_it_resumes_exactly(run, tmp_path, name):
    cut = raising_in_round(3, PowerCut)
    with pytest.raises(PowerCut):
        run(method(name), SILOS, out=tmp_path / "cut", intercept=cut)
    assert same(run(method(name), SILOS).weights, run(method(name), SILOS, out=tmp_path / "cut", resume=True).weights)


class Decaying(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = 0.1 / server_round
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("make", "instruction"),
    [
        (lambda: FedProx(proximal_mu=100), "proximal-mu"),
        (lambda: DifferentialPrivacyClientSideFixedClipping(FedAvg(), 1.0, 1.0, 2), "clipping_norm"),
        (Decaying, "lr"),
    ],
)
def test_a_strategy_that_instructs_its_clients_is_refused(monkeypatch, make, instruction):
    monkeypatch.setitem(globals(), "WithOrders", type("Orders", (IncrementalMethod,), {"server": flower_server(make)}))
    with pytest.raises(UserError, match=f"sends its clients '{instruction}'"):
        halves(method("Orders"))


def test_a_single_client_does_not_make_it_wait_for_more(run):
    assert run(method("FedAdam"), SILOS | {"domains": "plain"}).results["status"] == "completed"


@pytest.mark.system
def test_robust_strategies_outlast_a_poisoned_site(run):
    def poison(message, reply):
        if message.metadata.message_type == "train" and message.content["config"]["client"] == "grainy":
            weights = unpack(reply.content["weights"])
            spoilt = {key: 5 * torch.rand_like(t) if t.is_floating_point() else t for key, t in weights.items()}
            reply.content["weights"] = pack(spoilt)
        return reply

    def accuracy(name):
        settings = SILOS | {"dataset": "demo", "data": None, "backbone-width": 8, "token-width": 32, "batch-size": 16}
        return run(name, settings | {"rounds": 3, "local-epochs": 2}, intercept=poison).results["steps"][0][
            "per_domain"
        ]

    assert max(accuracy("finetune").values()) < 25
    for name in ROBUST:
        assert max(accuracy(method(name)).values()) > 45, name
