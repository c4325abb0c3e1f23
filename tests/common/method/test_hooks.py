"""What a method can rely on: its log, the number of clients, the schedule, and that fixed weights stay home."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR

import fedshift
from fedshift.common.errors import UserError
from fedshift.common.method import Client, IncrementalMethod, LinearNet, Server, Turn
from fedshift.strategies import reference_to
from tests.support.helpers import Traffic, halves, same


class LoggingClient(Client):
    def train(self):
        self.log(images=len(self.data), clients=self.turn.clients)
        self.log(images=torch.tensor(len(self.data) + 2.0), wild=float("nan"))
        return super().train()


class LoggingServer(Server):
    def finish_stage(self, replies):
        self.log(sampled=len(replies.updates), clients=self.turn.clients)
        return super().finish_stage(replies)


class Logging(IncrementalMethod):
    scenario = "cross-silo"
    client = LoggingClient
    server = LoggingServer


def test_both_halves_log_and_a_masked_client_does_not(run):
    row = run(reference_to(Logging)).metrics[-1]
    assert row["logged"] == {"sampled": 3, "clients": 3}
    assert row["stages"][0]["logged"] == {"clients": 3, "images": 20}  # 19 training images at each site
    assert "logged" not in run(reference_to(Logging), {"secure-aggregation": True}).metrics[-1]["stages"][0]


def test_the_number_of_clients_is_not_that_of_the_sampled(run):
    rows = run(reference_to(Logging), {"scenario": "incremental", "clients-per-round": 2, "rounds": 1}).metrics
    assert [(row["logged"]["sampled"], row["logged"]["clients"]) for row in rows] == [(2, 3), (2, 4), (2, 5)]


def test_only_numbers_are_logged():
    with pytest.raises(UserError, match="single numbers"):
        halves("fedavg")[1].log(features=torch.ones(3))


@pytest.mark.parametrize("schedule", ["cosine", "step"])
def test_the_schedule_is_pytorchs(schedule):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.2)
    oracle = CosineAnnealingLR(optimizer, 8) if schedule == "cosine" else MultiStepLR(optimizer, [4, 6])
    for number in range(1, 9):
        _, client = halves("fedavg", {"lr": 0.2, "rounds": 8, "lr-schedule": schedule}, turn=Turn(round=number))
        assert [group["lr"] for group in client.optimizer().param_groups] == pytest.approx(2 * oracle.get_last_lr())
        optimizer.step()
        oracle.step()


class HeadOnly(IncrementalMethod):
    scenario = "cross-silo"

    def build_model(self, trunk, setup):
        return LinearNet(trunk.requires_grad_(False), len(setup.classes))


class ThawingClient(Client):
    def train(self):
        self.model.requires_grad_(True)
        return super().train()


class Thawing(HeadOnly):
    client = ThawingClient


KERNEL = "trunk.blocks.0.first.0.weight"


@pytest.mark.parametrize("is_masked", [False, True])
def test_weights_that_do_not_train_never_travel_but_are_in_the_model(run, digits, is_masked):
    seen = []

    def watch(message, reply):
        for content in (message.content, reply.content):
            seen.extend(record["layout"].numpy().tobytes() for record in content.array_records.values())
        return reply

    finished = run(reference_to(HeadOnly), {"secure-aggregation": is_masked}, intercept=watch)
    assert any(b"head.weight" in layout for layout in seen)
    assert not any(KERNEL.encode() in layout for layout in seen)
    assert KERNEL in finished.weights
    assert len(fedshift.load(finished.folder).predict(digits / "plain")) == 24


def test_a_weight_that_a_client_thaws_does_travel(run):
    frozen, thawed = (run(reference_to(method)).weights for method in (HeadOnly, Thawing))
    assert not same({KERNEL: frozen[KERNEL]}, thawed)
    with pytest.raises(UserError, match="takes no gradient"):
        run(reference_to(Thawing), {"secure-aggregation": True})


def test_bytes_are_counted_by_record(run):
    results = run("scaffold", intercept=(traffic := Traffic())).results
    assert {way: set(sizes) for way, sizes in results["bytes"].items()} == {
        "up": {"weights", "drift", "metrics"},
        "down": {"weights", "variate"},
    }
    assert [sum(results["bytes"][way].values()) for way in ("up", "down")] == [
        results["bytes_up"],
        results["bytes_down"],
    ]
    values = sum(tensor.nbytes for _, _, up in traffic for tensor in up["drift"].values())
    assert values < results["bytes"]["up"]["drift"] < 1.2 * values


def test_an_earlier_tasks_model_gives_that_tasks_scores(run, digits):
    finished = run("finetune")
    loaded = fedshift.load(finished.folder)
    for task, step in enumerate(finished.results["steps"], 1):
        scores = loaded.evaluate(digits, task=task)["per_domain"]
        assert {name: scores[name]["accuracy"] for name in step["per_domain"]} == pytest.approx(step["per_domain"])
    with pytest.raises(UserError, match="tasks 1, 2, 3"):
        loaded.evaluate(digits, task=4)
