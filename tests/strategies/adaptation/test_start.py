"""The closed-form start, and a target that is drawn evenly."""

import math

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn import functional as F

from fedshift.common.method import Start, Statistics, gaussian_head
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.model.predict import Predictor
from tests.support.helpers import QUICK_OPTIONS, configure, halves, same, tensor_images
from tests.support.sites import ONE_EACH

GRADIENT = ["source-only", "pl", "fdac", "kd3a", "shot", "decision", "transda", "cpga", "fade", "fada"]
ON_FEATURES = {"backbone": "random-conv", "added-blocks": 1, "closed-form-start": True, "allow-per-image": True}


def start_on(features, labels):
    sources = Statistics.empty(features.shape[1], int(labels.max()) + 1)
    sources.add(features, labels)
    return Start(gaussian_head(sources, 0.1), sources)


@pytest.mark.parametrize("method", GRADIENT)
def test_every_network_begins_as_the_head(method):
    _, client = halves(method, ON_FEATURES, count=60)
    model = client.model
    trunk = next(module for module in model.modules() if hasattr(module, "frozen_blocks"))
    features = F.normalize(client.data.outputs(trunk), dim=1).double()
    start = start_on(features, client.data.labels).softened()
    model.start_from(start)
    found = client.data.outputs(model).softmax(1).double()
    torch.testing.assert_close(found, start.head(features).softmax(1), atol=2e-3, rtol=0)


def test_softening_leaves_a_lead_of_twelve_and_never_sharpens():
    labels = torch.arange(400) % 2
    for apart, is_softened in ((20, True), (0.5, False)):
        start = start_on(apart * F.one_hot(labels, 4) + torch.randn(400, 4).double(), labels)
        logits = start.softened().head(start.sources.class_means.T)
        lead = float(logits[0, 0] - logits[0, 1] + logits[1, 1] - logits[1, 0]) / 2
        assert (lead == pytest.approx(12)) == is_softened
        assert torch.equal(start.softened().head.weight, start.head.weight) != is_softened


def test_known_shares_undo_an_offset_where_one_class_is_rare():
    labels, truth = torch.arange(4000) % 2, (torch.arange(4000) % 10 == 0).long()
    sources, target = (3 * F.one_hot(y, 5) + torch.randn(4000, 5).double() for y in (labels, truth))
    start = start_on(sources, labels)
    moved = target + torch.tensor([2.0, -2, 1, 0, 0])
    corrected = start.corrected(start.correction(moved.mean(0), torch.tensor([0.9, 0.1]).double()))
    oracle = torch.from_numpy(LinearDiscriminantAnalysis().fit(sources, labels).predict(target))
    assert (start.head(moved).argmax(1) == oracle).double().mean() < 0.95
    assert (corrected.head(moved).argmax(1) == oracle).double().mean() > 0.995


def test_a_target_is_drawn_evenly_by_its_pseudo_labels():
    _, client = halves("pl", {"even-target": True}, name="tinted", labelled=False)
    classes = torch.tensor([0] * 80 + [1] * 7 + [2] * 3)
    client.data = tensor_images(20.0 * F.one_hot(classes))
    client.model = torch.nn.Identity()
    assert classes[torch.cat([batch.index for batch in client.batches(size=10)])].bincount().tolist() == [30] * 3


@pytest.mark.parametrize("is_even", [True, False])
def test_a_teacher_that_leans_to_one_class_is_debiased(is_even):
    _, client = halves("pl", {"even-target": is_even}, name="tinted", labelled=False)
    logits = torch.tensor([[[0.0, 0, -30]] * 4]) + torch.tensor([math.log(3), 0, 0])
    for _ in range(60):
        found = client.debiased(logits)
    assert float(found[0, 0, 0] - found[0, 0, 1]) == pytest.approx(0 if is_even else math.log(3), abs=1e-4)


def test_the_recipe_is_for_a_users_own_images_only():
    keys = ("closed_form_start", "even_target", "fall_back")
    own = configure(method="fdac", data="/any").settings
    assert [getattr(own, key) for key in keys] == [True] * 3
    assert (own.class_weight, own.readout, own.added_blocks) == ("balanced", "wide", 1)
    for published in ({"data": "/any", "preset": "paper"}, {"data": "/any", "dataset": "pacs"}, {}):
        settings = configure(method="fdac", **published).settings
        assert [getattr(settings, key) for key in keys] == [False] * 3
        assert (settings.class_weight, settings.readout) == ("none", "last")
    assert configure(method="fdac", data="/any", trainable_blocks=2).settings.readout == "last"
    assert not configure(method="fdac", data="/any", backbone="resnet10").settings.closed_form_start


@pytest.mark.parametrize("method", GRADIENT)
def test_a_run_begins_with_a_model_that_knows_the_sources(run, digits, method):
    finished = run(method, ON_FEATURES | QUICK_OPTIONS.get(method, {}))
    predictor = Predictor(finished.folder)
    predictor.model.load_state_dict(load_tensors(finished.folder / "start.safetensors")[0])
    files = sorted((digits / "plain").glob("*/*"))
    assert sum(row.label == row.path.parent.name for row in predictor.predict(files)) >= 20


def test_masks_change_nothing_in_the_start(run):
    plain, masked = (run("source-only", ON_FEATURES | {"secure-aggregation": wanted}) for wanted in (False, True))
    assert same(plain.model("start"), masked.model("start"))


def test_real_sites_are_told_that_their_class_sums_go_unmasked(sites):
    finished = sites(ONE_EACH).run("pl", ON_FEATURES)
    assert finished.results["privacy"]["unmasked"]["class-sums"] == ["plain", "slanted"]
    assert finished.results["choice"]["reason"] != "no-evidence"
