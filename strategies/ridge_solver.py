"""Ridge regression from sums of feature statistics. See docs/fedridge.md."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import Tensors


@dataclass
class Statistics:
    """All that ridge regression needs to know about labelled features."""

    gram: Tensor  # Σ h hᵀ
    sums: Tensor  # Σ h onehot(y)ᵀ
    counts: Tensor  # Σ onehot(y)

    @classmethod
    def empty(cls, width: int, classes: int, device: torch.device | None = None) -> "Statistics":
        shapes = (width, width), (width, classes), (classes,)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    def add(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        members = F.one_hot(labels, len(self.counts)).double() * (1 if weights is None else weights[:, None])
        self.gram.addmm_(features.T, features if weights is None else features * weights[:, None])
        self.sums.addmm_(features.T, members)
        self.counts += members.sum(0)

    @property
    def variance(self) -> float:
        """The features' total variance."""
        count = self.counts.sum()
        return max(float(self.gram.trace() / count - (self.sums.sum(1) / count).square().sum()), 1e-9)

    def as_record(self) -> Tensors:
        """The Gram matrix is symmetric, so half of it travels."""
        half = torch.cat([row[place:] for place, row in enumerate(self.gram)])
        return {"gram": half, "sums": self.sums, "counts": self.counts}

    @classmethod
    def weighted(cls, record: Tensors) -> "Statistics":
        """A record with a Gram matrix for each class is for balanced weights: every class counts as much."""
        if record["gram"].ndim == 2:
            counts = record["counts"]
            weights = counts.sum() / (counts > 0).sum() / counts.clamp(min=1)
            record = {"gram": weights @ record["gram"], "sums": record["sums"] * weights, "counts": counts * weights}
        return cls.from_record(record)

    @classmethod
    def from_record(cls, record: Tensors) -> "Statistics":
        width = len(record["sums"])
        gram = record["gram"].new_empty(width, width)
        for place, row in enumerate(record["gram"].split(list(range(width, 0, -1)))):
            gram[place, place:] = gram[place:, place] = row
        return cls(gram, record["sums"], record["counts"])


def solve(statistics: Statistics, ridge: float | Literal["auto"]) -> Tensors:
    """The head that minimises Σ‖Wh + b − onehot(y)‖² + λv‖W‖², where v is the total variance of the features.

    With "auto", λ climbs a grid of half-decades for as long as the Bayesian evidence of the training labels rises.
    """
    count = statistics.counts.sum()
    mean, shares = statistics.sums.sum(1) / count, statistics.counts / count
    scatter = torch.addr(statistics.gram, mean, mean, alpha=-float(count))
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
