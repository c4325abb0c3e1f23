"""The default network for adaptation methods."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.heads.start import Start
from fedshift.common.models.trunk import Trunk


class CosineNet(nn.Module):
    """A backbone and a classifier on its unit-length features. The classifier's rows are class prototypes."""

    temperature = 0.05
    class_axes = {"directions": 0, "lengths": 0}

    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.directions = nn.Linear(trunk.width, classes, bias=False).weight
        self.lengths = nn.Parameter(self.directions.detach().norm(dim=1, keepdim=True))
        self.bias: nn.Parameter | None = None

    def prepare_for_a_start(self) -> None:
        """A closed-form head has a bias, which the papers' classifier lacks."""
        self.bias = nn.Parameter(torch.zeros(len(self.directions)))
        self.class_axes = self.class_axes | {"bias": 0}

    @torch.no_grad()
    def start_from(self, start: Start) -> None:
        assert self.bias is not None
        self.directions.copy_(start.head.weight * self.temperature)
        self.lengths.copy_(self.directions.norm(dim=1, keepdim=True))
        self.bias.copy_(start.head.bias)

    @property
    def prototypes(self) -> Tensor:
        return self.lengths * F.normalize(self.directions, dim=1)

    def classify(self, features: Tensor) -> Tensor:
        logits = F.normalize(features, dim=1) @ self.prototypes.T / self.temperature
        return logits if self.bias is None else logits + self.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.trunk(x))
