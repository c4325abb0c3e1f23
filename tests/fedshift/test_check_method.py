"""Every method passes `check_method`, and each of its checks can fail."""

import itertools
from pathlib import Path

import pytest
import torch

from fedshift.common.method import AdaptationClient, AdaptationMethod, Client, IncrementalMethod, Sent, Server, TokenNet
from fedshift.strategies import find_method, method_references
from fedshift.testing import check_method
from tests.support.helpers import ROOT

pytestmark = pytest.mark.slow

CASES = [(name, {}) for name in method_references()]
CASES += [(name, {"pool": False}) for name in ("fedl2p", "feddualprompt")]
CASES += [(f"{ROOT}/examples/min_entropy.py:MinEntropy", {})]  # The guide's own test checks FedProx.


@pytest.mark.parametrize(
    ("name", "settings"), CASES, ids=[name.split(":")[-1] + "-no-pool" * bool(s) for name, s in CASES]
)
def test_method_passes(name, settings):
    check_method(find_method(name), settings)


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
    ("base", "parts", "message"),
    [
        (IncrementalMethod, {"client": SendsLabels}, "declares.*'labels', which it does not declare"),
        (IncrementalMethod, {"client": SendsLabels, "sends": {"labels": Sent("y")}}, "declare it as per_image"),
        (IncrementalMethod, {"client": HidesLabelsInWeights}, "among its weights"),
        (IncrementalMethod, {"client": KeepsACounter}, "is repeatable"),
        (IncrementalMethod, {"server": ForgetsOnResume}, "resumes exactly"),
        (IncrementalMethod, {"build_model": batch_model}, "independently of the batch"),
        (IncrementalMethod, {"client": DoesNothing}, "learns on the demo"),
        (AdaptationMethod, {"client": AsksForLabels}, "asked for the target's labels"),
        (AdaptationMethod, {"client": PeeksAtFolders}, "ignores target labels"),
    ],
)
def test_a_broken_method_fails_the_right_check(base, parts, message):
    threads = torch.get_num_threads()
    with pytest.raises(AssertionError, match=message):
        check_method(type("Broken", (base,), parts), {"rounds": 1, "batch-size": 64})
    assert torch.get_num_threads() == threads
