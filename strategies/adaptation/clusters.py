"""SHOT's class centroids, from which the source-free methods take their pseudo-labels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Clusters(NamedTuple):
    points: Tensor  # each image's features with a 1 appended, at unit length
    centroids: Tensor
    predicted: Tensor  # false for a class that the classifier gives to no image

    def similarity(self) -> Tensor:
        """Each image's cosine to each centroid; −∞ for classes that are never predicted."""
        return (self.points @ F.normalize(self.centroids, dim=1).T).masked_fill(~self.predicted, -torch.inf)


def cluster(features: Tensor, probabilities: Tensor) -> Clusters:
    """SHOT's centroids: weighted by probability at first, then recomputed from the images nearest to each."""
    points = F.normalize(F.pad(features, (0, 1), value=1.0), dim=1)
    classes = probabilities.shape[1]
    soft = probabilities.T @ points / (probabilities.sum(0)[:, None] + 1e-8)
    first = Clusters(points, soft, F.one_hot(probabilities.argmax(1), classes).any(0))
    members = F.one_hot(first.similarity().argmax(1), classes).T.to(points.dtype)
    counts = members.sum(1, keepdim=True)
    return first._replace(centroids=torch.where(counts > 0, members @ points / counts.clamp(min=1), soft))
