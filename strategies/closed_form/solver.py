"""The closed-form heads, from sums of feature statistics. See docs/explanation/fedridge.md."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fedshift.common.method import Head, Setup, Statistics, Tensors, gaussian_head, total, tune
from fedshift.strategies.closed_form.network import LOGIT_SCALE, has_gram_by_class


def is_gaussian(setup: Setup) -> bool:
    return setup.settings.class_weight == "balanced" and not has_gram_by_class(setup)


def head_from(folds: Sequence[Statistics], setup: Setup, ridge: float | None = None) -> tuple[Head, float]:
    """The head that the settings ask for, and its λ. A `ridge` takes the place of one that would be chosen."""
    options = setup.options
    ridge = ridge if options.ridge == "auto" else options.ridge
    return solve_head(folds if options.cv_folds > 1 else [total(folds)], is_gaussian(setup), ridge)


def solve_head(folds: Sequence[Statistics], balanced: bool, ridge: float | None = None) -> tuple[Head, float]:
    """A Gaussian head if `balanced`, and otherwise ridge regression. Several folds tune it by cross-validation."""
    whole = total(folds)
    if not balanced and len(folds) == 1:
        weights = solve(whole, ridge or "auto")
        return as_head(weights), float(weights["ridge"])
    fit = gaussian_head if balanced else _ridge_head
    tuning = tune(folds, fit, balanced, ridge)
    return fit(whole, tuning.ridge).scaled(tuning.scale or 1), tuning.ridge


def as_weights(head: Head, ridge: float) -> Tensors:
    weights = {"head.weight": head.weight / LOGIT_SCALE, "head.bias": head.bias / LOGIT_SCALE}
    return {name: tensor.float().contiguous() for name, tensor in (weights | {"ridge": torch.tensor(ridge)}).items()}


def as_head(weights: Tensors) -> Head:
    return Head(weights["head.weight"].double(), weights["head.bias"].double()).scaled(LOGIT_SCALE)


def _ridge_head(statistics: Statistics, ridge: float) -> Head:
    return as_head(solve(statistics, ridge))


def solve(statistics: Statistics, ridge: float | Literal["auto"]) -> Tensors:
    """The head that minimises Σ‖Wh + b − onehot(y)‖² + λv‖W‖², where v is the total variance of the features.

    With "auto", λ climbs a grid of half-decades for as long as the Bayesian evidence of the training labels rises.
    """
    count = statistics.counts.sum()
    mean = statistics.mean
    shares = statistics.counts / count
    scatter = statistics.scatter
    cross = statistics.sums - torch.outer(mean, statistics.counts)
    variance = max(float(scatter.trace() / count), 1e-9)
    spread = count * (1 - shares.square().sum())  # of the one-hot labels

    @functools.cache
    def fit(strength: float) -> tuple[float, Tensor]:
        """Twice the negative log evidence per class, up to a constant, and the weights."""
        system = scatter / (strength * variance)
        system.diagonal().add_(1)
        factor = torch.linalg.cholesky(system)
        weights = torch.cholesky_solve(cross, factor) / (strength * variance)
        unexplained = (spread - (cross * weights).sum()).clamp(min=1e-12)
        return float((count - 1) * unexplained.log() + 2 * factor.diagonal().log().sum()), weights

    if ridge == "auto":
        step = -2
        for direction in (1, -1):
            while abs(step + direction) <= 8 and fit(10 ** ((step + direction) / 2))[0] < fit(10 ** (step / 2))[0]:
                step += direction
        ridge = math.pow(10, step / 2)
    weights = fit(ridge)[1]
    head = {"head.weight": weights.T, "head.bias": shares - mean @ weights, "ridge": torch.tensor(ridge)}
    return {name: tensor.float().contiguous() for name, tensor in head.items()}
