"""Groups, the intervals of rates, predictive values, and a threshold's promise."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binom, norm, t
from sklearn.metrics import precision_score
from statsmodels.stats.proportion import proportion_confint

from fedshift.common.evaluation.by_group import Cases, Groups
from fedshift.common.evaluation.calibration import Calibration, fit_two_classes
from fedshift.common.evaluation.metrics import scores_of
from fedshift.common.evaluation.operating_point import misses_allowed, predictive_values, threshold_for, too_few
from tests.support.helpers import configure
from tests.support.scores import assert_agrees


def cases_of(classes, count=600, units=None, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    odds = np.exp(1.5 * np.eye(classes)[labels] + rng.normal(size=(count, classes)))
    units = np.arange(count) if units is None else units
    return Cases(odds / odds.sum(1, keepdims=True), labels, units, Calibration())


def test_a_patient_has_the_disease_if_any_image_has_and_else_the_commonest_label():
    groups, labels = Groups.of(np.array([7, 7, 7, 3, 3, 5])), np.array([0, 0, 1, 2, 0, 2])
    assert groups.labels(labels, positive=1).tolist() == [0, 2, 1]
    assert groups.labels(labels, positive=None).tolist() == [0, 2, 0]


def test_scores_by_group_are_scikit_learns_on_the_pooled_predictions():
    cases = cases_of(2, units=np.random.default_rng(1).integers(400, size=600))
    table = pd.DataFrame({"p": cases.probabilities[:, 1], "label": cases.labels}).groupby(cases.units)
    p, labels = table.p.mean().to_numpy(), table.label.max().to_numpy()
    classes = ("benign", "malignant")
    scores = scores_of(cases.by_group(configure().settings, classes).counts(), classes)
    assert_agrees(scores.model_dump(), np.stack([1 - p, p], axis=1), labels)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_rates_of_independent_images_have_wilsons_intervals(classes):
    cases = cases_of(classes)
    scores = scores_of(cases.counts(), "abc"[:classes])
    for label, name in enumerate("abc"[:classes]):
        for rate, side in (("sensitivity", np.equal), ("specificity", np.not_equal)):
            hits = side(cases.predicted, label)[side(cases.labels, label)]
            alpha = 2 * norm.sf(t.ppf(0.975, len(hits) - 1))
            expected = 100 * np.array(proportion_confint(hits.sum(), len(hits), alpha, method="wilson"))
            assert scores.class_interval(rate, name) == pytest.approx(expected, abs=0.8)


def test_copies_of_a_patient_do_not_narrow_them():
    once = cases_of(2, count=100)
    tenfold = once.subset(np.arange(100).repeat(10))
    first, second = (scores_of(each.counts(), "ab").class_interval("sensitivity", "a") for each in (once, tenfold))
    assert first == pytest.approx(second)


def test_predictive_values_are_precisions_at_the_samples_prevalence_and_follow_bayes_at_another():
    cases = cases_of(3)
    scores = scores_of(cases.counts(), "abc")
    truth, given = cases.labels == 1, cases.predicted == 1
    positive, negative = predictive_values(scores, "b", truth.mean())
    assert positive.value == pytest.approx(100 * precision_score(truth, given))
    assert negative.value == pytest.approx(100 * precision_score(~truth, ~given))
    assert positive.interval[0] < positive.value < positive.interval[1]
    scores.sensitivity["b"], scores.specificity["b"] = 90, 80
    assert [rate.value for rate in predictive_values(scores, "b", 0.1)] == pytest.approx([100 * 9 / 27, 100 * 72 / 73])


def test_below_its_threshold_a_class_gives_way_to_the_next():
    probabilities = np.array([[0.5, 0.3, 0.2], [0.1, 0.15, 0.75], [0.3, 0.6, 0.1]])
    assert Calibration(threshold=0.2, positive=2).labels(probabilities).tolist() == [2, 2, 1]
    assert Calibration(threshold=0.8, positive=2).labels(probabilities).tolist() == [0, 1, 1]


def test_ninety_percent_takes_29_patients():
    assert [misses_allowed(patients, 0.9) for patients in (0, 28, 29, 45, 46)] == [None, None, 0, 0, 1]
    assert "29 patients with melanoma, and there are 28" in too_few(28, "melanoma", 0.9)
    assert misses_allowed(10**4, 1) is None


@pytest.mark.parametrize("patients", [29, 60, 200])
def test_a_threshold_keeps_its_promise_as_often_as_it_states(patients):
    """It is kept in exactly the share of trials that the binomial law gives, and that is at least 95%."""
    trials = np.random.default_rng(0).normal(size=(2000, patients))
    kept = np.mean([norm.sf(threshold_for(scores, 0.9)) >= 0.9 for scores in trials])
    stated = binom.sf(misses_allowed(patients, 0.9), patients, 0.1)
    assert stated >= 0.95
    assert kept == pytest.approx(stated, abs=3 * np.sqrt(stated * (1 - stated) / 2000))


def test_the_threshold_that_a_run_sets_from_counts_keeps_it_too():
    rng, labels, kept = np.random.default_rng(0), np.arange(120) % 2, []
    for _ in range(300):
        p = expit(2 * labels - 1 + rng.normal(size=120))
        found = fit_two_classes(Cases(np.stack([1 - p, p], 1), labels, np.arange(120), Calibration()).counts(), 1, 0.9)
        odds = (np.log(found.threshold / (1 - found.threshold)) - found.shift) / found.scale
        kept.append(norm.sf(odds - 1) >= 0.9)
    assert np.mean(kept) >= 0.95
