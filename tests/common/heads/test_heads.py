"""The balanced head, its tuning from sums, and a site's own head, on generated features."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn import functional as F

from fedshift.client_app.privacy.patients import without_thin_folds
from fedshift.common.heads.blend import blend
from fedshift.common.heads.gaussian import gaussian_head
from fedshift.common.heads.site_head import FOLDS, Labelled, from_logits, from_sums
from fedshift.common.heads.tuning import ridge_for, tune
from fedshift.common.training.statistics import folds_in, stacked, total


def drawn(means, sizes, images_each=1, noise=1.0):
    """Normal classes. A patient's images are nearly the same."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    features = means[labels] + noise * torch.randn(len(labels), means.shape[1], dtype=torch.float64)
    patients = torch.arange(len(labels)).repeat_interleave(images_each)
    jitter = 0.01 * torch.randn(len(patients), means.shape[1])
    return Labelled(features[patients] + jitter, labels[patients], patients % FOLDS, len(sizes))


def class_means(classes, width, distance):
    return distance * F.normalize(torch.randn(classes, width, dtype=torch.float64), dim=1)


def balanced_accuracy(logits, labels):
    return np.mean([(logits.argmax(1)[labels == label] == label).double().mean() for label in labels.unique()])


def test_the_gaussian_head_is_scikit_learns_with_a_bias_for_uncertain_means():
    images = drawn(class_means(3, 6, 2), [200, 40, 10])
    head = gaussian_head(total(images.sums()), 1e-9)
    x, y = images.features.numpy(), images.labels.numpy()
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)
    sizes = np.bincount(y)
    expected = oracle.decision_function(x) - np.log(sizes) + 6 / (2 * sizes)
    assert head(images.features).log_softmax(1).numpy() == pytest.approx(
        torch.from_numpy(expected).log_softmax(1).numpy(), abs=1e-5
    )


def test_a_rare_class_is_found_as_often_as_a_common_one():
    means = class_means(2, 100, 2)
    folds = drawn(means, [2000, 30]).sums()
    head = gaussian_head(total(folds), tune(folds, gaussian_head, balanced=True).ridge)
    test = drawn(means, [2000, 2000])
    assert float(head(test.features).argmax(1).double().mean()) == pytest.approx(0.5, abs=0.06)


def test_a_class_without_images_is_never_given():
    images = drawn(class_means(3, 4, 1), [20, 0, 20])
    assert gaussian_head(total(images.sums()), 0.1)(100 * images.features).softmax(1)[:, 1].max() == 0


def test_the_temperature_from_sums_is_that_from_new_images():
    means = class_means(3, 40, 1.5)
    folds = drawn(means, [300, 300, 300]).sums()
    tuning = tune(folds, gaussian_head, balanced=True)
    test = drawn(means, [3000] * 3)
    logits = gaussian_head(total(folds), tuning.ridge)(test.features)
    best = min(F.cross_entropy(scale * logits, test.labels) for scale in np.logspace(-2, 3, 101))
    assert F.cross_entropy(tuning.scale * logits, test.labels) < best + 0.02


def test_folds_by_patient_regularise_more_than_folds_by_image():
    images = drawn(class_means(2, 60, 1), [30, 30], images_each=6)
    by_image = Labelled(images.features, images.labels, torch.arange(len(images.labels)) % FOLDS, 2)
    ridges = [tune(each.sums(), gaussian_head, balanced=True).ridge for each in (images, by_image)]
    assert ridges[0] > 10 * ridges[1]


def test_one_fold_cannot_be_cross_validated():
    whole = total(drawn(class_means(2, 4, 1), [9, 9]).sums())
    tuning = tune([whole], gaussian_head, balanced=True)
    assert (tuning.ridge, tuning.scale) == (ridge_for(whole, 1), None)


def test_folds_come_back_from_their_record():
    folds = drawn(class_means(2, 4, 1), [9, 9]).sums()
    for found, fold in zip(folds_in(stacked(folds)), folds, strict=True):
        torch.testing.assert_close(vars(found), vars(fold))


def site_head_for(own, others):
    sums = total(others.sums())
    return from_sums(own, sums, ridge_for(sums, 1), balanced=True).own


def test_a_site_head_removes_the_sites_offset():
    means = class_means(3, 20, 3)
    shifted = means + 2 * (means[0] - means[1])
    head = site_head_for(drawn(shifted, [10, 10, 10]), drawn(means, [500] * 3))
    test = drawn(shifted, [500] * 3)
    assert balanced_accuracy(head(test.features), test.labels) > 0.85


def test_a_site_that_contradicts_the_others_leans_on_itself():
    means = class_means(2, 10, 3)
    head = site_head_for(drawn(means.flip(0), [20, 20]), drawn(means, [2000, 2000]))
    test = drawn(means.flip(0), [500, 500])
    assert balanced_accuracy(head(test.features), test.labels) > 0.9


def test_a_site_head_finds_a_class_that_the_site_has_never_had():
    means = class_means(3, 20, 4)
    head = site_head_for(drawn(means, [60, 60, 0]), drawn(means, [300] * 3))
    assert (head(drawn(means, [0, 0, 200]).features).argmax(1) == 2).double().mean() > 0.9


def test_a_model_that_has_memorised_a_sites_images_does_not_decide_alone():
    means = class_means(2, 10, 3)
    own, test = drawn(means, [40, 40]), drawn(means, [500, 500])
    head = from_logits(own, 5.0 * F.one_hot(own.labels), balanced=True, were_trained_on=True)
    logits = head.own(test.features) + head.lean * 5.0 * F.one_hot(torch.randint(2, (1000,)))
    assert balanced_accuracy(logits, test.labels) > 0.6  # On new images the model only guesses.


def test_one_lucky_image_does_not_move_the_blend():
    labels = torch.tensor([0] * 50 + [1])
    usual = F.one_hot(torch.zeros(51, dtype=torch.int64), 2).double()
    assert blend(torch.stack([usual, F.one_hot(labels).double()]), labels, [1, 0], balanced=True)[1] == 0


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 2)), min_size=1, max_size=120))
def test_no_fold_of_a_class_is_thinner_than_it_must_be(images):
    patients, labels = np.array(images).T
    needs = [*((labels == label, 3) for label in np.unique(labels)), (labels >= 0, 10)]
    folds = without_thin_folds(patients % 5, patients, needs)
    assert len(set(zip(patients, folds, strict=True))) == len(set(patients))
    for members, least in needs:
        sizes = [len(set(patients[members & (folds == fold)])) for fold in set(folds[members])]
        assert min(sizes) >= least or set(folds[members]) == {0}
