"""scikit-learn as the oracle for scores."""

import numpy as np
import pytest
from sklearn import metrics


def assert_agrees(scores, probabilities, labels, predicted=None):
    classes = range(probabilities.shape[1])
    predicted = probabilities.argmax(1) if predicted is None else predicted
    assert scores["confusion"] == metrics.confusion_matrix(labels, predicted, labels=classes).tolist()
    assert scores["accuracy"] == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
    assert scores["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(labels, predicted))
    for name, sign in (("sensitivity", np.equal), ("specificity", np.not_equal)):
        expected = [100 * metrics.recall_score(sign(labels, c), sign(predicted, c)) for c in classes]
        assert list(scores[name].values()) == pytest.approx(expected)
    auc = np.mean([metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in classes])
    assert scores["auc"] == pytest.approx(auc, abs=0.002)

    top, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.searchsorted(np.linspace(0, 1, 16)[1:-1], top)
    error = sum(abs((is_right[bins == each] - top[bins == each]).sum()) for each in set(bins)) / len(top)
    assert scores["calibration_error"] == pytest.approx(100 * error, abs=0.05)
