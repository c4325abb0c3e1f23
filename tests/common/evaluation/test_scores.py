"""Figures from counts, against scikit-learn on the pooled predictions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import binom, norm
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from fedshift.common.evaluation.calibration import Calibration, fit_temperature, fit_two_classes, losses_by_scale
from fedshift.common.evaluation.counts import count
from fedshift.common.evaluation.metrics import differences, evaluation_of, scores_of
from fedshift.common.evaluation.verdict import warnings_about
from tests.support.scores import assert_agrees


def counts_of(probabilities, labels, units=None):
    units = np.arange(len(labels)) if units is None else units
    return count(probabilities, probabilities.argmax(1), labels, units)


def two(p):
    return np.stack([1 - p, p], axis=1)


@given(st.sampled_from([2, 3, 10]), st.sampled_from([0.05, 1, 6]), st.integers(0, 999))
def test_counts_of_several_sites_give_the_pooled_figures(classes, spread, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(90) % classes)
    p = softmax(spread * (rng.normal(size=(90, classes)) + np.eye(classes)[labels]), axis=1)
    first, second = (counts_of(p[rows], labels[rows], rows) for rows in np.split(np.arange(90), [25]))
    names = list("abcdefghij"[:classes])
    assert first.is_possible()
    assert scores_of(first + second, names) == scores_of(counts_of(p, labels), names)
    assert_agrees(scores_of(first + second, names).model_dump(), p, labels)


def test_what_is_undefined_is_null():
    scores = scores_of(counts_of(np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0, 0]), np.array([7, 7])), ["a", "b"])
    assert (scores.auc, scores.sensitivity, scores.specificity) == (None, {"a": 50, "b": None}, {"a": None, "b": 50})
    assert {scores.interval(figure) for figure in ("accuracy", "balanced_accuracy", "auc")} == {None}
    assert scores.intervals["sensitivity"] == {"a": None, "b": None}
    assert scores.calibration_error == pytest.approx(45, abs=1e-4)


def test_a_perfect_score_on_few_groups_is_not_certain():
    labels = np.arange(10) % 2
    low, high = scores_of(counts_of(two(0.1 + 0.8 * labels), labels), ["a", "b"]).intervals["accuracy"]
    assert 60 < low < 75
    assert high == 100


@pytest.mark.runs
def test_intervals_cover_the_truth_on_grouped_data():
    """A patient's images share most of their noise. A score is normal with unit variance, 1.2 higher if malignant."""
    rng, trials = np.random.default_rng(0), 400
    sensitivity, specificity = norm.cdf(1.2 - 0.8), norm.cdf(0.8)
    truth = {"accuracy": 35 * sensitivity + 65 * specificity, "balanced_accuracy": 50 * (sensitivity + specificity)}
    truth["auc"] = norm.cdf(1.2 / np.sqrt(2))
    gap = truth["auc"] - norm.cdf(1.2 / np.sqrt(4))  # to a second model with as much noise again
    covered = dict.fromkeys([*truth, "difference", "auc by image"], 0)
    for _ in range(trials):
        patient = np.repeat(np.arange(60), rng.integers(1, 9, 60))
        labels = (rng.random(60) < 0.35).astype(int)[patient]
        score = 1.2 * labels + 0.8 * rng.normal(size=60)[patient] + 0.6 * rng.normal(size=len(patient)) - 0.8
        units = rng.integers(2**62, size=60)[patient]
        counts = counts_of(two(expit(score)), labels, units)
        intervals = scores_of(counts, ["a", "b"]).intervals
        worse = counts_of(two(expit(score + rng.normal(size=60)[patient])), labels, units)
        intervals["difference"] = differences(counts, worse)["auc"].interval
        intervals["auc by image"] = scores_of(counts_of(two(expit(score)), labels), ["a", "b"]).intervals["auc"]
        for name, value in (truth | {"difference": gap, "auc by image": truth["auc"]}).items():
            covered[name] += intervals[name][0] <= value <= intervals[name][1]
    print(covered)
    assert covered.pop("auc by image") < 0.85 * trials
    assert all(0.92 * trials <= hits <= 0.98 * trials for hits in covered.values()), covered


def test_a_model_that_always_says_benign_is_warned_of():
    labels = np.repeat([0, 1], [174, 90])
    useless, good = counts_of(two(np.full(264, 0.2)), labels), counts_of(two(0.1 + 0.8 * labels), labels)
    first, second = warnings_about(evaluation_of(["benign", "malignant"], {"north": useless, "south": good}))
    assert "At north, the model never finds malignant" in first
    assert "on 90 image" in first
    assert "65.9% is no better than always answering with the largest class, benign" in second


@pytest.mark.parametrize("positive", [0, 1])
def test_two_classes_are_scaled_as_by_logistic_regression_and_keep_their_labels(positive):
    rng = np.random.default_rng(0)
    margin = rng.normal(size=4000) * 6
    labels = (rng.random(4000) < expit(0.3 * margin - 1)).astype(int)
    counts, logits = counts_of(two(expit(margin)), labels), torch.tensor(np.stack([0 * margin, margin], axis=1))
    probabilities, decided = fit_two_classes(counts, positive, None).decide(logits)
    oracle = LogisticRegression(C=1e9).fit(margin[:, None], labels).predict_proba(margin[:, None])
    assert probabilities == pytest.approx(oracle, abs=2e-3)
    assert (decided == (margin > 0)).all()
    _, decided = fit_two_classes(counts, positive, 0.9).decide(logits)
    patients = (labels == positive).sum()
    needed = 1 - (binom.ppf(0.05, patients, 0.1) - 1) / patients  # to promise 90% with 95% confidence
    assert needed - 1e-9 <= metrics.recall_score(labels, decided, pos_label=positive) < needed + 0.002


def test_the_temperature_undoes_overconfidence():
    logits = 2 * torch.randn(5000, 4)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert fit_temperature(losses_by_scale(5 * logits, labels).numpy()).scale == pytest.approx(0.2, rel=0.07)
    assert Calibration().decide(logits)[0] == pytest.approx(logits.softmax(1).numpy(), abs=1e-6)
