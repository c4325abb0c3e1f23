"""Smoothing a target's predictions over a graph of nearest neighbours.

It follows Zhou et al., "Learning with Local and Global Consistency", NeurIPS 2003.
"""

import torch
from torch import Tensor

from fedshift.common.method import agreement, nearest

_PROPAGATION_STEPS = 15


class NeighbourGraph:
    """D^-½ (A + Aᵀ) D^-½, sparse, where A links each image to its nearest by the cube of their centred cosine."""

    def __init__(self, features: Tensor, count: int) -> None:
        cosines, self._neighbours = nearest(features, count)
        size, count = self._neighbours.shape
        starts = torch.arange(size, device=features.device).repeat_interleave(count)
        pairs = torch.stack([starts, self._neighbours.flatten()])
        pairs = torch.cat([pairs, pairs.flip(0)], dim=1)
        weights = cosines.clamp(min=0).pow(3).flatten().repeat(2).double()
        degrees = weights.new_zeros(size).index_add_(0, pairs[0], weights)
        weights = weights * degrees.clamp(min=1e-12).rsqrt()[pairs].prod(0)
        self.matrix = torch.sparse_coo_tensor(pairs, weights, (size, size), check_invariants=False).coalesce()

    def agreement(self, scores: Tensor) -> float:
        return agreement(scores, self._neighbours)

    def propagate(self, probabilities: Tensor, smoothing: float) -> Tensor:
        smoothed = probabilities
        for _ in range(_PROPAGATION_STEPS):
            smoothed = smoothing * torch.sparse.mm(self.matrix, smoothed) + (1 - smoothing) * probabilities
        return smoothed / smoothed.sum(1, keepdim=True)
