"""Ridge regression from sums of feature statistics. See docs/explanation/fedridge.md."""

import functools
import math
from typing import Literal

import torch
from torch import Tensor

from fedshift.common.method import Statistics, Tensors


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
