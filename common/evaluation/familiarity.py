"""How far an image lies from the training images, of which only sums are known."""

import torch
from torch import Tensor

from fedshift.common.protocol.records import Tensors
from fedshift.common.training.statistics import Statistics

UNFAMILIAR = 2.0  # From this distance on, an image counts as unlike any seen in training.
_SHRINKAGE = 0.1  # of the mean variance; it is added in every direction


class Familiarity:
    def __init__(self, summary: Tensors) -> None:
        statistics = Statistics.weighted({name: tensor.cpu() for name, tensor in summary.items()})
        count = float(statistics.counts.sum())
        width = len(statistics.gram)
        values, vectors = torch.linalg.eigh(statistics.scatter)
        values = values.clamp(min=0)
        shrunk = values + _SHRINKAGE * count * statistics.variance / width
        self._mean = statistics.mean
        self._whitening = vectors / shrunk.sqrt()
        # A training image lies closer than a new one of its kind, as it is in the sums. Leaving it out undoes that.
        leverage = float((values / shrunk).sum()) / count
        self._usual = max(leverage / (1 - leverage), 1e-12)

    def distances(self, features: Tensor) -> Tensor:
        """Squared Mahalanobis distances, as multiples of the usual one for a new image from the training sites."""
        whitened = (features.cpu().double() - self._mean) @ self._whitening
        return whitened.square().sum(1) / self._usual
