"""DECISION: SHOT on all source models at once, through a learned combination of their logits.

Ahmed et al., "Unsupervised Multi-source Domain Adaptation Without Access to Source Data", CVPR 2021.
"""

import torch
from torch import Tensor, nn

from fedshift.common.method import Batch, Setup, Trunk
from fedshift.strategies.adaptation.clusters import Clusters
from fedshift.strategies.adaptation.shot import Options, shot_loss
from fedshift.strategies.adaptation.source_free import PAPER, Ensemble, SourceFreeClient, SourceFreeMethod


class WeightedEnsemble(Ensemble):
    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__(trunk, setup)
        self.trust = nn.Parameter(torch.empty(len(self.members)).uniform_(-1, 1))

    @property
    def shares(self) -> Tensor:
        return self.trust.sigmoid() / self.trust.sigmoid().sum()

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members], dim=2) @ self.shares


def joint_labels(clusters: list[Clusters], shares: Tensor) -> Tensor:
    """The nearest of the share-weighted centroids to each image's share-weighted features."""
    points, centroids, predicted = (torch.stack(parts, dim=-1) for parts in zip(*clusters, strict=True))
    return torch.cdist(points @ shares, centroids @ shares).masked_fill(~predicted.any(1), torch.inf).argmin(1)


class DecisionClient(SourceFreeClient):
    network = WeightedEnsemble

    def adapt_members(self) -> None:
        self.self_train(self.model)

    def relabel(self) -> None:
        self.labels = joint_labels([self.clusters(member) for member in self.model.members], self.model.shares.detach())

    def target_loss(self, batch: Batch) -> Tensor:
        return shot_loss(self.model(batch.x), self.rows_of(self.labels, batch), self.options.pseudo_weight)


class Decision(SourceFreeMethod):
    """SHOT on a learned combination of the source models."""

    name = "decision"
    options = Options
    client = DecisionClient
    presets = {**SourceFreeMethod.presets, "paper": {**PAPER, "adapt-batch-size": 32}}

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return WeightedEnsemble(trunk, setup)
