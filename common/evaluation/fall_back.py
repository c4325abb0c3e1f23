"""Choosing between an adapted model and its start, at the target. docs/guides/adapting.md gives the rule."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.evaluation.unlabelled import neighbours_among
from fedshift.common.heads.start import Start
from fedshift.common.training.neighbours import agreement

# These were chosen on the development targets that docs/results.md names.
_LEAST_AGREEMENT = 0.65
_SETTLED = 0.85  # A label is settled if this share of the image's neighbours have it too.
_MOST_OVERRULED = 0.03  # of all the labels, settled ones that may change
_LEAST_KEPT = 0.25  # of the images that the start gave a class
_FOUND = 0.01  # The start has found a class if it gives it this share of the images.


@dataclass(frozen=True)
class Knowledge:
    """What the target knows of its images, besides their pixels."""

    shares: Tensor | None = None  # of the classes
    labels: dict[int, int] = field(default_factory=dict)  # by the image's place


def weigh(
    features: Tensor, before: Tensor, after: Tensor, start: Start | None, knowledge: Knowledge
) -> tuple[str, Tensor]:
    """The reason for one model, and what to add to the start's logits. `features` and `before` are the start's."""
    correction = torch.zeros(before.shape[1], dtype=torch.float64)
    if start and knowledge.shares is not None:
        correction = start.correction(features.mean(0), knowledge.shares)
        before = start.corrected(correction).head(features)
    return _reason(features, before.argmax(1), after.argmax(1), before.shape[1], knowledge), correction


def _reason(features: Tensor, before: Tensor, after: Tensor, classes: int, knowledge: Knowledge) -> str:
    counts_before, counts_after = (labels.bincount(minlength=classes) for labels in (before, after))
    is_found = counts_before >= _FOUND * len(before)
    if knowledge.shares is not None:
        is_found &= knowledge.shares > 0
    if (counts_after < _LEAST_KEPT * counts_before)[is_found].any() and not knowledge.labels:
        return "class-lost"
    if knowledge.labels:
        is_better = _balanced_accuracy(after, knowledge.labels) > _balanced_accuracy(before, knowledge.labels)
        return "labels-for" if is_better else "labels-against"
    if knowledge.shares is not None:
        is_nearer = _distance(counts_after, knowledge.shares) < _distance(counts_before, knowledge.shares)
        return "shares-for" if is_nearer else "shares-against"
    sample, neighbours = neighbours_among(features)
    return _by_the_clusters(before[sample], after[sample], neighbours)


def _by_the_clusters(before: Tensor, after: Tensor, neighbours: Tensor) -> str:
    """Neighbours can speak for a change only where they disagreed. A whole cluster that moves may move either way."""
    was, now = (agreement(F.one_hot(labels).double(), neighbours) for labels in (before, after))
    if was < _LEAST_AGREEMENT:
        return "no-clusters"
    if now <= was:
        return "no-gain"
    is_settled = (before[neighbours] == before[:, None]).double().mean(1) >= _SETTLED
    return "overruled" if (is_settled & (before != after)).double().mean() > _MOST_OVERRULED else "clusters"


def _balanced_accuracy(given: Tensor, known: dict[int, int]) -> float:
    truth = torch.tensor(list(known.values()))
    is_right = (given[list(known)] == truth).double()
    return float(torch.stack([is_right[truth == label].mean() for label in truth.unique()]).mean())


def _distance(counts: Tensor, shares: Tensor) -> float:
    """Hellinger's, in which a rare class counts for more than its share."""
    return float(((counts / counts.sum()).sqrt() - shares.sqrt()).norm())
