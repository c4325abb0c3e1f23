"""An operator who has a copy of an image tries to tell from the scores whether a site has it."""

from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from fedshift.client_app.runtime.real import RealRuntime
from fedshift.common.evaluation import count_records
from fedshift.common.evaluation.coarse import coarsened
from fedshift.common.evaluation.counts import RESAMPLES, Counts, bin_of, count, log_odds
from fedshift.common.evaluation.metrics import scores_of
from fedshift.common.protocol.records import FIGURES
from fedshift.common.protocol.wire import unpack_all
from fedshift.common.results.scores import OwnFigures
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.images.pixel_cache import cached_pixels
from fedshift.model.predict import Predictor
from fedshift.server_app.evaluation.final_scores import FinalEvaluation
from tests.support.sites import ONE_EACH, Sites

SETTINGS = {"backbone": "random-conv", "backbone-width": 8, "scenario": "cross-silo", "test-fraction": 0.4}


class Operator:
    """It keeps every record of scores that the server receives or unmasks, and knows the final model."""

    def __init__(self, folder, monkeypatch, settings):
        self.counts, self.figures = [], {}
        federation = Sites(demo_folder(), folder, ONE_EACH).with_defaults()
        self.outsiders = {}
        for site, data in federation.data.items():
            self.outsiders[site] = [demo_folder() / path.relative_to(data) for path in image_files(data)[::2]]
            for path in image_files(data)[::2]:
                path.unlink()
        add_sums = FinalEvaluation._add_sums

        def keeping(final, totals, sums, *more):
            self.counts += [(list(ONE_EACH), count_records.from_record(record)) for record in sums.values()]
            add_sums(final, totals, sums, *more)

        monkeypatch.setattr(FinalEvaluation, "_add_sums", keeping)
        self.finished = federation.run("fedridge", SETTINGS | settings, intercept=self._keep)
        self.predictor = Predictor(self.finished.folder)
        self.members = {site: self._scored_at(federation.folder / site) for site in ONE_EACH}

    def _keep(self, message, reply):
        site = message.content["config"]["client"]
        if message.metadata.message_type == "evaluate.counts":
            received = unpack_all(reply.content)
            self.counts += [
                ([site], count_records.from_record(each)) for name, each in received.items() if "counts/" in name
            ]
            if figures := reply.content.config_records.get("config", {}).get(FIGURES):
                self.figures[site] = OwnFigures.model_validate_json(figures).site
        return reply

    def _scored_at(self, state):
        (file,) = state.glob("runs/*/test-predictions.csv")
        return [state / line.split(",")[0] for line in file.read_text(encoding="utf-8-sig").splitlines()[1:]]

    def _look_at(self, paths):
        """Each image's probabilities, its class, and the weights that it would have in resamples without a key."""
        probabilities = self.predictor.calibration.decide(self.predictor.logits(paths))[0]
        digests = cached_pixels(list(map(str, paths)), self.predictor.settings.image_size)[0].digests.tolist()
        weights = np.stack([np.random.default_rng(digest).poisson(1, RESAMPLES) for digest in digests])
        return probabilities, np.array([int(path.parent.name) for path in paths]), weights

    def best_auc(self):
        """Half of the outsiders are candidates. The other half show the operator what such images usually give."""
        usual = {site: self._look_at(paths[1::2]) for site, paths in self.outsiders.items()}
        truth, clues = [], []
        for site in ONE_EACH:
            for is_member, paths in ((1, self.members[site]), (0, self.outsiders[site][::2])):
                truth += [is_member] * len(paths)
                clues.append(self._clues(site, self._look_at(paths), usual))
        tests = np.concatenate(clues, axis=1)
        together = (tests / (tests.std(1, keepdims=True) + 1e-9)).sum(0)
        return max(roc_auc_score(truth, test) for test in (*tests, together))

    def _clues(self, site, candidates, usual):
        """Likelihood ratios of a candidate's bins and of its cell of the confusion, and its trace in the resamples."""
        probabilities, labels, weights = candidates
        clues = np.zeros((3, len(labels)))
        confusions = [([site], np.array(self.figures[site].confusion))] if site in self.figures else []
        for holders, counts in [each for each in self.counts if site in each[0]]:
            others, classes, _ = (np.concatenate(parts) for parts in zip(*map(usual.get, holders), strict=True))
            found = counts.ranks.ravel() / counts.ranks.sum()
            expected = np.bincount(_cells(others, classes, counts).ravel(), minlength=len(found)) / others.size
            clues[0] += _log_ratio(found, expected)[_cells(probabilities, labels, counts)].sum(1)
            moves = counts.resampled_images - counts.images_by_class
            clues[1] += ((weights - 1) * moves.T[labels]).mean(1)
            confusions.append((holders, counts.confusion))
        for holders, confusion in confusions:
            others, classes, _ = (np.concatenate(parts) for parts in zip(*map(usual.get, holders), strict=True))
            expected = np.bincount(10 * classes + others.argmax(1), minlength=100) / len(classes)
            clues[2] += _log_ratio(confusion.ravel() / confusion.sum(), expected)[10 * labels + probabilities.argmax(1)]
        return clues


def _cells(probabilities, labels, counts):
    classes, _, bins = counts.ranks.shape
    side = 2 * np.arange(classes) + (labels[:, None] == np.arange(classes))
    return side * bins + bin_of(log_odds(probabilities), classes, bins)


def _log_ratio(found, expected):
    return np.log((found + 0.1 / len(found)) / (expected + 1 / len(found)))


@pytest.mark.runs
@pytest.mark.parametrize("settings", [{}, {"secure-aggregation": False}])
def test_the_scores_of_a_real_site_do_not_show_whether_it_has_an_image(tmp_path, monkeypatch, settings):
    operator = Operator(tmp_path, monkeypatch, settings)
    assert operator.counts
    print(auc := operator.best_auc())
    assert auc <= 0.6


@pytest.mark.runs
@pytest.mark.parametrize("leak", ["fine counts", "resamples without a key"])
def test_the_same_attack_finds_a_leak(tmp_path, monkeypatch, leak):
    if leak == "fine counts":
        for module in ("client_app.privacy.outgoing_scores", "server_app.evaluation.final_scores"):
            monkeypatch.setattr(f"fedshift.{module}.kind_of_counts", lambda settings: Counts)
    else:
        monkeypatch.setattr(RealRuntime, "keyed", lambda site, units: units)
    print(auc := Operator(tmp_path, monkeypatch, {"secure-aggregation": False}).best_auc())
    assert auc > 0.95


def drawn(rng, images, classes, shift=0.0):
    labels = np.r_[np.arange(classes), rng.integers(classes, size=images - classes)]
    logits = rng.normal(size=(images, classes)) + shift + 1.5 * np.eye(classes)[labels]
    probabilities = softmax(logits, axis=1)
    return count(probabilities, probabilities.argmax(1), labels, rng.integers(2**62, size=images))


@given(st.integers(0, 2**32), st.integers(2, 6), st.integers(10, 200))
def test_one_sites_coarse_counts_give_its_own_figures(seed, classes, images):
    fine = drawn(np.random.default_rng(seed), images, classes)
    coarse = coarsened(fine, images / 8, 3)
    assert coarse.is_possible()
    ours, true = (scores_of(counts, "abcdef"[:classes]) for counts in (coarse, fine))
    assert (ours.sensitivity, ours.specificity, ours.images_by_class()) == (
        true.sensitivity,
        true.specificity,
        true.images_by_class(),
    )
    assert (ours.auc, ours.calibration_error / 100) == pytest.approx((true.auc, true.calibration_error / 100), abs=1e-4)
    for name, figure in true:  # also one that is added later
        if isinstance(figure, int | float) and name != "calibration_error":
            assert getattr(ours, name) == pytest.approx(figure, abs=1e-4), name
    assert ours.intervals["auc"] == pytest.approx(true.intervals["auc"], abs=2e-3)


@pytest.mark.parametrize(("classes", "images"), [(2, 100), (2, 1000), (3, 200), (7, 500)])
def test_the_overall_auc_of_sites_that_differ_is_within_a_hundredth(classes, images):
    rng = np.random.default_rng(0)
    for _ in range(5):
        sites = [drawn(rng, images, classes, shift=rng.normal(size=classes) / 2) for _ in range(3)]
        coarse = reduce(add, (coarsened(counts, images / 4, 3) for counts in sites))
        assert coarse.auc().value == pytest.approx(reduce(add, sites).auc().value, abs=0.01)
