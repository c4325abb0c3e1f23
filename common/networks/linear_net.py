"""The plainest network."""

from torch import Tensor, nn

from fedshift.common.heads.start import Start
from fedshift.common.models.trunk import Trunk


class LinearNet(nn.Module):
    """A backbone and a linear classifier."""

    class_axes = {"head.weight": 0, "head.bias": 0}

    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = nn.Linear(trunk.width, classes)

    def start_from(self, start: Start) -> None:
        start.head.copy_into(self.head, self.trunk.length)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x))
