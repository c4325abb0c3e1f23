"""Sums of feature vectors, which add up across sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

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

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.gram + other.gram, self.sums + other.sums, self.counts + other.counts)

    def __sub__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.gram - other.gram, self.sums - other.sums, self.counts - other.counts)

    @property
    def class_means(self) -> Tensor:
        """A column for each class, which is zero for one without images."""
        return self.sums / torch.where(self.counts > 0, self.counts, 1)

    @property
    def within_classes(self) -> Tensor:
        """The scatter of the features around their own class's mean."""
        return torch.addmm(self.gram, self.class_means, self.sums.T, alpha=-1)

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


def total(parts: Sequence[Statistics]) -> Statistics:
    return reduce(add, parts)


def without_fold(folds: list[Statistics], fold: int) -> list[Statistics]:
    return folds[:fold] + folds[fold + 1 :]


def by_fold(features: Tensor, labels: Tensor, classes: int, folds: Tensor, count: int) -> list[Statistics]:
    parts = [Statistics.empty(features.shape[1], classes, features.device) for _ in range(count)]
    for fold, part in enumerate(parts):
        part.add(features[folds == fold], labels[folds == fold])
    return parts


def stacked(folds: Sequence[Statistics]) -> Tensors:
    """A record with a first axis for the folds, if there are several."""
    records = [fold.as_record() for fold in folds]
    return {name: torch.stack([record[name] for record in records]).squeeze(0) for name in records[0]}


def folds_in(record: Tensors) -> list[Statistics]:
    """The inverse of `stacked`."""
    if record["counts"].ndim == 1:
        return [Statistics.weighted(record)]
    parts = zip(record["gram"], record["sums"], record["counts"], strict=True)
    return [Statistics.from_record({"gram": gram, "sums": sums, "counts": counts}) for gram, sums, counts in parts]
