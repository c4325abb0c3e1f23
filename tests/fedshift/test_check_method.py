"""Each check of `check_method` can fail. tests/strategies/test_every_method.py puts the methods through them."""

import itertools
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from fedshift.common.method import AdaptationClient, AdaptationMethod, Client, IncrementalMethod, Sent, Server, TokenNet
from fedshift.testing import Checks, check_method, checks_of

pytestmark = pytest.mark.runs

SHORT = {"rounds": 1, "batch-size": 64}


class SendsLabels(Client):
    def train(self):
        return self.update(labels={"y": self.data.labels})


class HidesLabelsInWeights(Client):
    def train(self):
        self.model.register_buffer("extra", self.data.labels)
        return self.update()


class KeepsACounter(Client):
    calls = itertools.count()

    def loss(self, batch):
        return super().loss(batch) * (1 + next(self.calls) % 1009 / 1009)


class ForgetsOnResume(Server):
    previous = None

    def aggregate(self, updates):
        new, old = super().aggregate(updates), self.previous
        self.previous = new
        return new if old is None else new | {"classifier.bias": old["classifier.bias"]}


class UsesTheBatch(TokenNet):
    def forward(self, x):
        logits = super().forward(x)
        return logits - logits.mean(0)


class AsksForLabels(AdaptationClient):
    def target_loss(self, batch):
        return self.loss(batch)


class PeeksAtFolders(AdaptationClient):
    def target_loss(self, batch):
        first = min(Path(self.settings.data, self.name).rglob("*.png"), key=lambda path: path.name)
        return self.model(batch.x).square().mean() * len(first.parent.name)


class DoesNothing(Client):
    def loss(self, batch):
        return 0 * super().loss(batch)


def batch_model(self, trunk, setup):
    return UsesTheBatch(trunk, 8, len(setup.classes))


@pytest.mark.parametrize(
    ("base", "parts", "check", "message"),
    [
        (
            IncrementalMethod,
            {"client": SendsLabels},
            Checks.sends_only_what_it_declares,
            "declares.*'labels', which it does not declare",
        ),
        (
            IncrementalMethod,
            {"client": SendsLabels, "sends": {"labels": Sent("y")}},
            Checks.sends_only_what_it_declares,
            "declare it as per_image",
        ),
        (IncrementalMethod, {"client": HidesLabelsInWeights}, Checks.sends_only_what_it_declares, "among its weights"),
        (IncrementalMethod, {"client": KeepsACounter}, Checks.is_repeatable, "is repeatable"),
        (IncrementalMethod, {"server": ForgetsOnResume}, Checks.resumes_exactly, "resumes exactly"),
        (
            IncrementalMethod,
            {"build_model": batch_model},
            Checks.predicts_independently_of_the_batch,
            "independently of the batch",
        ),
        (IncrementalMethod, {"client": DoesNothing}, lambda checks: checks.learns(50), "learns on the demo"),
        (
            AdaptationMethod,
            {"client": AsksForLabels},
            Checks.sends_only_what_it_declares,
            "asked for the target's labels",
        ),
        (AdaptationMethod, {"client": PeeksAtFolders}, Checks.ignores_target_labels, "ignores target labels"),
    ],
)
def test_a_broken_method_fails_the_right_check(base, parts, check, message):
    with checks_of(type("Broken", (base,), parts), SHORT) as checks, pytest.raises(AssertionError, match=message):
        check(checks)


@pytest.mark.parametrize(
    ("base", "left_out"), [(AdaptationMethod, set()), (IncrementalMethod, {"ignores_target_labels"})]
)
def test_check_method_makes_every_check_that_applies(monkeypatch, base, left_out):
    mocks = {name: Mock() for name in vars(Checks) if not name.startswith("_")}
    for name, mock in mocks.items():
        monkeypatch.setattr(Checks, name, mock)
    check_method(type("Any", (base,), {}), min_accuracy=70)
    assert {name for name, mock in mocks.items() if not mock.called} == left_out
    mocks["learns"].assert_called_once_with(70)


def test_a_failed_check_leaves_the_threads_as_they_were():
    torch.set_num_threads(2)
    with pytest.raises(AssertionError, match="broken fails the check 'sends only what it declares'"):
        check_method(type("Broken", (IncrementalMethod,), {"client": SendsLabels}), SHORT)
    assert torch.get_num_threads() == 2
