"""A client's sum of clipped gradients, its bound, and the server's step."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedshift.common.method import Images, PrivateDescent, Setup, clipped_gradients
from fedshift.common.method.private import CLASS_WEIGHTS, COUNTS
from fedshift.common.training.per_image import per_image_gradients, trained_parameters
from tests.support.helpers import configure, halves, jittered, same

BOUND = 1 + 1e-9


def setup_with(**values):
    config = configure(method="fedavg", epsilon=1, **values)
    return Setup(config.settings, config.options, ("a", "b", "c"))


def patients(x, labels, groups=None):
    groups = torch.arange(len(x)) if groups is None else groups
    return Images(lambda index, augmented: x[index], len(x), labels, shares=1 / groups.bincount()[groups].double())


def flat(record):
    return torch.cat([record[name].flatten() for name in sorted(record)])


def coupling_network():
    """In training mode, each image's gradient would depend on the others."""
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.GELU(), nn.Linear(7, 3)).train()


@pytest.mark.parametrize("backbone", ["resnet", "adapters", "blocks", "transformer"])
def test_each_images_gradient_is_that_of_a_plain_loop(tiny_vit, backbone):
    settings = {
        "resnet": {"trainable-blocks": "all"},
        "adapters": tiny_vit | {"lora-rank": 2},
        "blocks": tiny_vit,
        "transformer": tiny_vit | {"trainable-blocks": "all"},
    }
    _, client = halves("fedavg", settings[backbone] | {"epsilon": 1}, count=5)
    model = client.model.to(memory_format=torch.channels_last)
    model.load_state_dict(jittered(model.state_dict()))
    ((batch, found),) = per_image_gradients(model, client.data, classes=3)
    trained = trained_parameters(model)
    assert any(name.startswith("trunk.blocks") for name in trained)
    for place in range(5):
        loss = F.cross_entropy(model(batch.x[place, None]), batch.y[place, None])
        expected = dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))
        torch.testing.assert_close({name: found[name][place] for name in found}, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("clip_norm", [0, 0.5, 100])
def test_the_record_is_the_weighted_sum_of_the_clipped_gradients(clip_norm):
    network, x, labels = nn.Linear(5, 3), torch.randn(70, 5), torch.arange(70) % 3
    images, weights = patients(x, labels, torch.arange(70) // 2), torch.tensor([1, 0.5, 0.25])
    record = clipped_gradients(network, images, setup_with(clip_norm=clip_norm), {CLASS_WEIGHTS: {"values": weights}})
    expected = torch.zeros(18)
    for image, label in zip(x, labels, strict=True):
        parts = torch.autograd.grad(F.cross_entropy(network(image), label), [network.bias, network.weight])
        gradient = torch.cat([part.flatten() for part in parts])
        expected += weights[label] / 2 * gradient / max(gradient.norm(), clip_norm)
    torch.testing.assert_close(record.pop(COUNTS).float(), math.sqrt(0.05) * labels.bincount() / 2)
    torch.testing.assert_close(flat(record).float(), math.sqrt(0.95) * expected)


@given(
    size=st.integers(1, 9),
    others=st.sampled_from([3, 64, 70]),
    scale=st.sampled_from([1e-20, 1, 1e3, 1e12, 1e30, math.inf, math.nan]),
    clip_norm=st.sampled_from([0, 1e-300, 1e-3, 1]),
    class_weight=st.sampled_from([1, 1e9, -1e9, math.nan]),
)
def test_no_image_or_patient_moves_the_record_by_more_than_one(size, others, scale, clip_norm, class_weight):
    """The patient comes first, so every other image has another place in its batch."""
    network, setup = coupling_network(), setup_with(clip_norm=clip_norm)
    network.load_state_dict({name: scale * t if "weight" in name else t for name, t in network.state_dict().items()})
    received = {CLASS_WEIGHTS: {"values": torch.full((3,), class_weight)}}
    x, labels = torch.randn(size + others, 5), torch.randint(3, (size + others,))
    groups = torch.cat([torch.zeros(size, dtype=torch.int64), 1 + torch.randint(30, (others,))])
    with_it = clipped_gradients(network, patients(x, labels, groups), setup, received)
    without = clipped_gradients(network, patients(x[size:], labels[size:], groups[size:]), setup, received)
    assert 0 < (flat(with_it) - flat(without)).norm() <= BOUND


def test_a_patient_whose_images_are_alike_reaches_the_bound():
    images = patients(torch.randn(1, 5).repeat(4, 1), torch.full((4,), 2), torch.full((4,), 0))
    record = clipped_gradients(coupling_network(), images, setup_with(clip_norm=0), {})
    assert float(flat(record).norm()) == pytest.approx(1)


@pytest.mark.parametrize("backbone", ["resnet", "adapters"])
def test_weights_that_magnify_rounding_do_not_let_one_image_move_the_others(tiny_vit, backbone):
    settings = {"resnet": {"trainable-blocks": "all"}, "adapters": tiny_vit | {"lora-rank": 2}}
    _, client = halves("fedavg", settings[backbone] | {"epsilon": 1}, count=65)
    client.model.load_state_dict(jittered(client.model.state_dict(), 5))
    (batch,) = client.data.in_order(65)
    with_it, without = (
        flat(clipped_gradients(client.model, patients(batch.x[first:], batch.y[first:]), client.setup, {}))
        for first in (0, 1)
    )
    alone = flat(clipped_gradients(client.model, patients(batch.x[:1], batch.y[:1]), client.setup, {}))
    torch.testing.assert_close(with_it - without, alone, atol=1e-9, rtol=0)


def test_a_gradient_that_is_not_finite_counts_as_zero():
    network, x, labels = nn.Linear(5, 3), torch.randn(6, 5), torch.arange(6) % 3
    x[0, 0] = math.nan
    found = clipped_gradients(network, patients(x, labels), setup_with(), {})
    expected = clipped_gradients(network, patients(x[1:], labels[1:]), setup_with(), {})
    torch.testing.assert_close(found["weight"], expected["weight"])


def test_no_buffer_changes_or_is_sent():
    network = coupling_network()
    before = copy.deepcopy(network.state_dict())
    record = clipped_gradients(network, patients(torch.randn(6, 5), torch.arange(6) % 3), setup_with(), {})
    assert same(before, network.state_dict())
    assert record.keys() == {COUNTS, *dict(network.named_parameters())}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_steps_from_the_state_alone_are_those_of_one_optimiser(optimizer):
    setup, state = setup_with(optimizer=optimizer, lr=0.1, lr_schedule="constant", clip_norm=1000), {}
    network, x, labels = nn.Linear(5, 3), torch.randn(12, 5), torch.arange(12) % 3
    plain = copy.deepcopy(network)
    kinds = {"sgd": {"momentum": 0.9}, "adamw": {"weight_decay": 0}}
    oracle = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](
        plain.parameters(), 0.1, **kinds[optimizer]
    )
    for number in (1, 2, 3):
        total = clipped_gradients(network, patients(x, labels), setup, {})
        network.load_state_dict(PrivateDescent(network, setup, state).step(network.state_dict(), total, 1e-9, number))
        oracle.zero_grad()
        (F.cross_entropy(plain(x), labels) / 1000).backward()
        oracle.step()
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), atol=1e-6, rtol=1e-4)


def recall_of_the_rare_class(class_weight):
    """Two classes that overlap, 19 to 1, and a third without images. The noise is that of ε = 1."""
    setup = setup_with(class_weight=class_weight, lr=3, rounds=10)
    labels = (torch.arange(3000) % 20 == 0).long()
    x = torch.randn(3000, 2) + labels[:, None]
    network, noise = nn.Linear(2, 3), 3.73 * math.sqrt(10)
    descent = PrivateDescent(network, setup, {})
    for number in range(1, 11):
        record = clipped_gradients(network, patients(x, labels), setup, descent.broadcast())
        total = {name: tensor + noise * torch.randn_like(tensor) for name, tensor in record.items()}
        network.load_state_dict(descent.step(network.state_dict(), total, noise, number))
    found = network(x).argmax(1) == labels
    return found[labels == 1].float().mean(), found[labels == 0].float().mean()


def test_balanced_classes_find_a_rare_one_from_noisy_counts():
    assert recall_of_the_rare_class("none")[0] < 0.2
    assert min(recall_of_the_rare_class("balanced")) > 0.5


@pytest.mark.runs
def test_opacus_is_imported_late_and_leaves_the_logging_alone():
    script = (
        "import logging, sys; from fedshift.strategies import FedAvg; print('opacus' in sys.modules);"
        "from fedshift.common.training.per_image import _opacus; _opacus(); print(logging.root.handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n[]\n"
