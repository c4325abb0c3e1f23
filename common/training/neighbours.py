"""Each image's nearest neighbours, and how far neighbours are alike."""

import torch
from torch import Tensor
from torch.nn import functional as F

_BLOCK = 1024


def nearest(features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each row, the centred cosines to its `count` nearest other rows, and their places."""
    points = F.normalize(features - features.mean(0), dim=1).float()
    found = []
    for start in range(0, len(points), _BLOCK):
        similarity = points[start : start + _BLOCK] @ points.T
        similarity.diagonal(start).fill_(-torch.inf)
        found.append(similarity.topk(min(count, len(points) - 1), dim=1))
    return torch.cat([block.values for block in found]), torch.cat([block.indices for block in found])


def agreement(scores: Tensor, neighbours: Tensor) -> float:
    """The correlation of an image's class scores with a neighbour's: 1 if they are equal, and 0 by chance."""
    centred = scores - scores.mean(0)
    spread = float(centred.square().sum())
    return float((centred * centred[neighbours].mean(1)).sum()) / spread if spread > 1e-12 else 0.0
