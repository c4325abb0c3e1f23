"""The closed-form statistics under differential privacy: what a client releases, and what the server makes of it.

docs/guides/privacy.md derives the sensitivity. All that the server does here is post-processing, and costs no privacy.
"""

import math

import torch
from torch import Tensor

from fedshift.common.method import Statistics, Tensors

# How the budget is spent. An image adds at most a length of one to each part, so it adds one to the whole.
_BUDGET = {"gram": 0.45, "sums": 0.5, "counts": 0.05}
SENSITIVITY = 1.001  # Features are a little longer than one, since they are rounded.
RIDGE = 0.5  # in units of the largest eigenvalue that the noise alone would give
_CLEARLY = 3  # standard deviations


def _factors(record: Tensors) -> dict[str, Tensor | float]:
    """A value above the Gram matrix's diagonal stands for two."""
    width = len(record["sums"])
    off_diagonal = Statistics(2 - torch.eye(width, dtype=torch.float64), record["sums"], record["counts"])
    factors: dict[str, Tensor | float] = {name: math.sqrt(share) for name, share in _BUDGET.items()}
    factors["gram"] = factors["gram"] * off_diagonal.as_record()["gram"].sqrt().to(record["gram"].device)
    return factors


def for_release(record: Tensors) -> Tensors:
    return {name: record[name] * factor for name, factor in _factors(record).items()}


def from_release(noisy: Tensors, noise: float) -> tuple[Statistics, float]:
    """Statistics that some images could have given, and their λ. `noise` is the standard deviation in each value."""
    record = {name: noisy[name] / factor for name, factor in _factors(noisy).items()}
    record["counts"] = record["counts"].clamp(min=noise / math.sqrt(_BUDGET["counts"]))
    statistics = Statistics.weighted(record)
    width = len(record["sums"])
    weights = statistics.counts / record["counts"]
    gram_noise = noise / math.sqrt(2 * _BUDGET["gram"]) * (float(weights.norm()) if record["gram"].ndim == 2 else 1)
    edge = 2 * gram_noise * math.sqrt(width)  # of Wigner's semicircle

    between = (statistics.sums / statistics.counts) @ statistics.sums.T
    values, vectors = torch.linalg.eigh(statistics.gram - between)
    # Below the edge an eigenvalue is noise. Above it, this undoes what the noise has added (Gavish and Donoho, 2017).
    kept = (values.clamp(min=edge).square() - edge**2).sqrt()
    statistics.gram = between + (vectors * kept) @ vectors.T
    return statistics, RIDGE * edge / statistics.variance


def clearly_present(noisy: Tensors, noise: float) -> Tensor:
    """For each class, whether its count is more than noise would give."""
    return noisy["counts"] > _CLEARLY * noise
