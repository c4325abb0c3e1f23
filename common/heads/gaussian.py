"""Linear discriminant analysis with equal priors."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.training.seeds import generator
from fedshift.common.training.statistics import Statistics

ABSENT = -1e4  # the logit of a class without images
_PROBES = 16


@dataclass(frozen=True)
class Head:
    """From features to logits, in double precision."""

    weight: Tensor  # (classes, width)
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def scaled(self, factor: float) -> "Head":
        return Head(factor * self.weight, factor * self.bias)

    @torch.no_grad()
    def copy_into(self, layer: nn.Linear, length: float = 1.0) -> None:
        """For a layer whose inputs are `length` times this head's."""
        layer.weight.copy_(self.weight / length)
        layer.bias.copy_(self.bias)


class Discriminant:
    """Gaussian classes that share one covariance: that within the classes, with `ridge` times the variance added."""

    def __init__(self, statistics: Statistics, ridge: float) -> None:
        self._images = float(statistics.counts.sum())
        added = ridge * statistics.variance
        scatter = statistics.within_classes
        scatter.diagonal().add_(added)
        self._factor = torch.linalg.cholesky(scatter)
        self._noise = _degrees_of_freedom(self._factor, added)

    def head(self, means: Tensor, counts: Tensor) -> Head:
        """Each column of `means` is as certain as a mean of that many images."""
        is_present = counts > 0
        centre = means[:, is_present].mean(1, keepdim=True)
        weight = self._images * torch.cholesky_solve(means - centre, self._factor) * is_present
        # Noise moves a mean away from all images, which would hide the rare classes.
        bias = -(weight * (means + centre)).sum(0) / 2 + self._noise / (2 * counts)
        return Head(weight.T, torch.where(is_present, bias, ABSENT))


def gaussian_head(statistics: Statistics, ridge: float) -> Head:
    return Discriminant(statistics, ridge).head(statistics.class_means, statistics.counts)


def _degrees_of_freedom(factor: Tensor, added: float) -> float:
    """tr((S + aI)⁻¹S) from the Cholesky factor of S + aI, by Hutchinson's estimate with fixed probes."""
    probes = torch.from_numpy(generator(0, "probes").choice([-1.0, 1.0], (len(factor), _PROBES))).to(factor.device)
    solved = torch.linalg.solve_triangular(factor, probes, upper=False)
    return len(factor) - added * float(solved.square().sum()) / _PROBES
