"""With a thousand classes, counts and scores take room in proportion to what occurs."""

import json

import numpy as np
import pytest

from fedshift.common.evaluation.count_records import load_counts, save_counts
from fedshift.common.evaluation.counts import count
from fedshift.common.evaluation.metrics import scores_of
from fedshift.common.results.scores import Scores

CLASSES = 1000


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(CLASSES), 50)
    return count(probabilities, probabilities.argmax(1), rng.integers(CLASSES, size=50), np.arange(50))


def test_counts_are_stored_small_and_whole(counts, tmp_path):
    save_counts(tmp_path / "counts", {"site": counts})
    assert (tmp_path / "counts").stat().st_size < 3e6  # Their arrays take 43 MB.
    assert np.array_equal(load_counts(tmp_path / "counts")["site"].resampled_ranks, counts.resampled_ranks)


def test_scores_are_stored_small_and_whole(counts):
    scores = scores_of(counts, [str(label) for label in range(CLASSES)])
    text = json.dumps(scores.model_dump(), indent=2)
    assert len(text) < 100_000
    assert Scores.model_validate_json(text) == scores
