"""Sums of feature vectors, which add up across sites."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.protocol.records import Tensors

_GRID = 2**16


def on_grid(features: Tensor) -> Tensor:
    """Unit-length features as multiples of 2⁻¹⁶. Double precision adds up 2²¹ of them exactly, in any order."""
    return (features * _GRID).round() / _GRID


@dataclass
class Statistics:
    """The sums for features h with labels y."""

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
    def mean(self) -> Tensor:
        return self.sums.sum(1) / self.counts.sum()

    @property
    def scatter(self) -> Tensor:
        """Σ (h − mean)(h − mean)ᵀ"""
        return torch.addr(self.gram, self.mean, self.mean, alpha=-float(self.counts.sum()))

    @property
    def variance(self) -> float:
        """The features' total variance."""
        return max(float(self.gram.trace() / self.counts.sum() - self.mean.square().sum()), 1e-9)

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
