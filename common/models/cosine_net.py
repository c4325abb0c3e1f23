"""The default network for adaptation methods."""

from torch import Tensor, nn
from torch.nn import functional as F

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

    @property
    def prototypes(self) -> Tensor:
        return self.lengths * F.normalize(self.directions, dim=1)

    def classify(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ self.prototypes.T / self.temperature

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.trunk(x))
