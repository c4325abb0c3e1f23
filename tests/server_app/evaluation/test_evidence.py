"""Evidence without labels, and images unlike any seen in training."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist

from fedshift.common.evaluation.familiarity import UNFAMILIAR, Familiarity
from fedshift.common.evaluation.unlabelled import evidence_of, observe
from fedshift.common.training.neighbours import agreement
from fedshift.common.training.statistics import Statistics
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from tests.support.helpers import same
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH

RANDOM = {"backbone": "random-conv"}
CLASSES = ["a", "b", "c"]


def summary_of(features):
    statistics = Statistics.empty(features.shape[1], 1)
    statistics.add(features, torch.zeros(len(features), dtype=torch.int64))
    return statistics.as_record()


def clusters():
    labels = torch.arange(300) % 3
    return 8 * torch.eye(3, 10).double()[labels] + torch.randn(300, 10), labels


def test_distances_are_mahalanobis_distances_in_units_of_a_new_images():
    training, new = (torch.randn(2, 200, 50).double() * torch.linspace(1, 3, 50)).unbind()
    covariance = np.cov(training.T, bias=True)
    covariance += 0.1 * np.trace(covariance) / 50 * np.eye(50)
    expected = cdist(new, training.mean(0, keepdim=True), "mahalanobis", VI=np.linalg.inv(covariance))[:, 0] ** 2
    familiarity = Familiarity(summary_of(training))
    distances = familiarity.distances(new)
    assert (distances.numpy() / expected).std() < 1e-12
    assert float(distances.mean()) == pytest.approx(1, abs=0.08)
    assert (distances < UNFAMILIAR).all()
    assert (familiarity.distances(new + 4) >= UNFAMILIAR).all()


def test_agreement_is_one_among_equals_and_minus_one_among_opposites():
    votes = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    assert agreement(votes, torch.tensor([[1], [0], [3], [2]])) == 1
    assert agreement(votes, torch.tensor([[2], [3], [0], [1]])) == -1


def test_a_sound_result_gets_no_warning_and_its_counts_are_right():
    features, after = clusters()
    before = torch.cat([torch.zeros(15, dtype=torch.int64), after[15:]])
    evidence = evidence_of(observe(features, before, after, 3, summary_of(clusters()[0])), CLASSES)
    assert (evidence.images, evidence.changed, evidence.warnings) == (300, 10, [])
    assert evidence.shares_before == pytest.approx({"a": 110 / 3, "b": 95 / 3, "c": 95 / 3})
    assert evidence.distance == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x, y: (x, y[torch.randperm(300)], y), "similar images often get different labels"),
        (lambda x, y: (x, y, (y + 1) % 3), "adaptation changed more than"),
        (lambda x, y: (x, y, 0 * y), "every image is labelled"),
    ],
)
def test_each_doubt_is_named(spoil, reason):
    record = observe(*spoil(*clusters()), 3, summary_of(clusters()[0]))
    assert reason in evidence_of(record, CLASSES).warnings[0]


@pytest.mark.parametrize(("method", "settings"), [("fdac", {}), ("shot", {}), ("fedridge-adapt", RANDOM)])
def test_the_evidence_is_that_of_the_final_model_and_changes_no_weight(run, digits, method, settings):
    finished = run(method, settings)
    labels = [row.label for row in Predictor(finished.folder).predict(image_files(digits / "tinted"))]
    evidence = finished.results["evidence"]
    assert evidence["shares_after"] == pytest.approx({name: 100 * labels.count(name) / 24 for name in "0123"})
    assert evidence["distance"] > 0
    assert evidence["changed"] is not None
    without = run(method, settings | {"evidence": False})
    assert same(finished.weights, without.weights)
    assert not without.results.get("evidence")


def test_only_the_target_keeps_the_sources_summary(sites):
    federation = sites(ONE_EACH)
    federation.run("pl")
    holders = [name for name in ONE_EACH if list((federation.folder / name).glob("runs/*/summary.safetensors"))]
    assert holders == ["tinted"]


def test_predict_flags_noise_and_not_the_training_images(run, digits, tmp_path):
    finished = run("fedridge", RANDOM | {"scenario": "cross-silo"})
    Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(tmp_path / "x.png")
    cli("predict", finished.folder, tmp_path / "x.png", digits / "plain", "--unfamiliar", "--csv", tmp_path / "out.csv")
    noise, *familiar = [row["unfamiliar"] for row in csv.DictReader((tmp_path / "out.csv").open())]
    assert noise == "yes"
    assert familiar.count("no") >= 22
