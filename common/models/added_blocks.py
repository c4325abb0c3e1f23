"""Small blocks that train on top of a frozen readout. See docs/guides/backbones.md."""

from torch import Tensor, nn

from fedshift.common.models.trunk import Trunk

_HIDDEN = 256


class AddedBlock(nn.Module):
    """A residual MLP that starts as the identity, so the features are the frozen ones until it has trained."""

    def __init__(self, width: int) -> None:
        super().__init__()
        output = nn.Linear(_HIDDEN, width)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _HIDDEN), nn.GELU(), output)

    def forward(self, state: Tensor) -> Tensor:
        return state + self.mlp(state.flatten(1)).view_as(state)


class AddedTrunk(Trunk):
    """For a frozen part that gives one vector for each image."""

    has_one_width = True

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__(nn.Identity(), [AddedBlock(width) for _ in range(blocks)], nn.Identity(), width, 1)
