"""Choosing a head's regularisation and temperature by cross-validation, from each fold's sums alone.

A held-out fold's sums give the mean of each class's logits, and their covariance. Normal draws stand in for its images.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.heads.gaussian import Head
from fedshift.common.training.seeds import generator
from fedshift.common.training.statistics import Statistics, total

Fit = Callable[[Statistics, float], Head]  # from sums and λ

SCALES = torch.logspace(-2, 2, 41, dtype=torch.float64)  # the inverse temperatures that are tried
_REACH = 6  # half-decades of shrinkage, each way
_DRAWS = 2048  # for a fold's classes together


@dataclass(frozen=True)
class Tuning:
    ridge: float
    scale: float | None  # of the logits. None if no fold could be held out.


def tune(folds: Sequence[Statistics], fit: Fit, balanced: bool, ridge: float | None = None) -> Tuning:
    """Unless it is given, λ climbs a grid for as long as the held-out cross-entropy falls.

    If `balanced`, every class counts equally in that. The scale always suits the classes as they occur.
    """
    whole = total(folds)
    splits = [(whole - fold, fold) for fold in folds if _can_be_held_out(fold, whole)]
    if not splits:
        return Tuning(ridge or ridge_for(whole, 1), None)

    @functools.cache
    def losses(step: int) -> Tensor:
        """By scale and class, summed over the images."""
        each = [
            _held_out_losses(fit(rest, ridge or ridge_for(rest, 10 ** (step / 2))), rest, fold) for rest, fold in splits
        ]
        return torch.stack(each).sum(0)

    weights = 1 / whole.counts.clamp(min=1) if balanced else torch.ones_like(whole.counts)

    def least_loss(step: int) -> float:
        return float((losses(step) @ weights).min())

    step = 0
    for direction in () if ridge else (-1, 1):
        while abs(step + direction) <= _REACH and least_loss(step + direction) < least_loss(step):
            step += direction
    return Tuning(ridge or ridge_for(whole, 10 ** (step / 2)), float(SCALES[int(losses(step).sum(1).argmin())]))


def ridge_for(statistics: Statistics, shrinkage: float) -> float:
    """The λ that adds this multiple of its mean eigenvalue to the scatter within the classes."""
    between = (statistics.class_means * statistics.sums).sum()
    within = max(float(statistics.gram.trace() - between), 1e-6 * float(statistics.counts.sum()))
    return shrinkage * within / len(statistics.gram) / statistics.variance


def _can_be_held_out(fold: Statistics, whole: Statistics) -> bool:
    is_learnt = whole.counts > fold.counts
    return bool(is_learnt.sum() >= 2 and fold.counts[is_learnt].any())


def _held_out_losses(head: Head, learnt: Statistics, fold: Statistics) -> Tensor:
    """A class that only this fold has cannot be found by any head, so it does not count."""
    labels = ((fold.counts > 0) & (learnt.counts > 0)).nonzero()[:, 0]
    means = head(fold.class_means.T[labels])
    covariance = head.weight @ fold.within_classes @ head.weight.T / fold.counts.sum()
    values, vectors = torch.linalg.eigh(covariance)
    root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
    draws = generator(0, "held out").standard_normal((max(4, _DRAWS // len(labels)), len(root)))
    logits = means[:, :, None] + (root @ torch.from_numpy(draws).to(root.device).T)
    targets = labels[:, None].expand(-1, len(draws))
    losses = fold.counts.new_zeros(len(SCALES), len(fold.counts))
    for place, scale in enumerate(SCALES.tolist()):
        losses[place, labels] = F.cross_entropy(scale * logits, targets, reduction="none").mean(1)
    return losses * fold.counts
