"""Telling a site's other look from its other mix of classes, from the sources' sums and the target's mean."""

import torch
from torch import Tensor

from fedshift.common.method import Statistics


def _class_means(statistics: Statistics) -> Tensor:
    """A column for each class that has images."""
    return statistics.class_means[:, statistics.counts > 0]


def with_equal_classes(statistics: Statistics) -> Statistics:
    """The sums as if the classes were equally large, with the same means and the same scatter around them."""
    present = statistics.counts > 0
    means = _class_means(statistics)
    size = statistics.counts[present].mean()
    sums = torch.zeros_like(statistics.sums)
    sums[:, present] = size * means
    return Statistics(statistics.within_classes + size * means @ means.T, sums, size * present)


def separation(statistics: Statistics) -> float:
    """The share of the features' variance that lies between the classes."""
    return 1 - float(statistics.within_classes.trace() / statistics.counts.sum()) / statistics.variance


def site_offset(sources: Statistics, ridge: float, target_mean: Tensor) -> Tensor:
    """The part of the gap between the means that another mix of classes does not explain. It is a posterior mean.

    The gap is taken to be a mix of the class means, plus an offset with the covariance of the classes times a factor.
    Every mix is equally likely. No mix leads out of the span of the class means, so the gap there gives the factor.
    `sources` must have equally large classes.
    """
    covariance = sources.within_classes
    covariance.diagonal().add_(ridge * sources.variance)
    whitening = torch.linalg.cholesky(covariance / sources.counts.sum())
    gap = target_mean - sources.mean
    means = _class_means(sources) - sources.mean[:, None]
    white_gap = torch.linalg.solve_triangular(whitening, gap[:, None], upper=False)[:, 0]
    white_means = torch.linalg.solve_triangular(whitening, means, upper=False)

    width, classes = means.shape
    span = white_means[:, 1:]  # The columns add up to zero, so one is redundant.
    outside = white_gap - span @ torch.linalg.pinv(span) @ white_gap
    factor = max(float(outside.square().sum()) / max(width - classes + 1, 1), 1e-9)
    system = white_means.T @ white_means
    system.diagonal().add_(factor * classes * (classes + 1))  # K(K + 1) is the precision of a flat Dirichlet's shares.
    mix = torch.linalg.solve(system, white_means.T @ white_gap)
    return gap - means @ mix
