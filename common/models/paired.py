"""A frozen backbone with a copy that trains beside it. See docs/guides/backbones.md.

The site computes and caches one vector for each image: the frozen features, followed by the copy's input.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.models.trunk import Trunk, WholeTrunk


@dataclass(frozen=True)
class Layout:
    """Where the frozen features and the copy's input lie in what a `PairedTrunk` is given."""

    frozen_width: int
    copy_shape: tuple[int, ...]  # of one image's input to the copy
    has_pixels: bool  # Otherwise that input is the output of the copy's own frozen blocks.

    def frozen_features(self, x: Tensor) -> Tensor:
        return x[:, : self.frozen_width]

    def copy_input(self, x: Tensor) -> Tensor:
        return x[:, self.frozen_width :].unflatten(1, self.copy_shape)


class PairedInput(nn.Module):
    """From normalised pixels to that vector. `below` are the blocks of the copy that do not train, if it has any."""

    def __init__(self, features: nn.Module, below: nn.Module | None, copy_size: int) -> None:
        super().__init__()
        self.features = features
        self.below = below
        self.copy_size = copy_size
        self.register_buffer("side", torch.tensor(copy_size))  # The fingerprint must tell the sizes apart.
        self.requires_grad_(False).eval()

    def _for_the_copy(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.copy_size:
            x = F.interpolate(x.float(), self.copy_size, mode="bilinear", antialias=True)
        if self.below is None:
            return x
        return self.below(x.to(next(self.below.parameters(), x).dtype))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.features(x).flatten(1).float(), self._for_the_copy(x).flatten(1).float()], dim=1)


class PairedTrunk(WholeTrunk):
    """Its features are the frozen ones and the copy's, side by side. A method may also take the two apart."""

    copy: Trunk
    layout: Layout

    def __init__(self, copy: Trunk, layout: Layout) -> None:
        super().__init__(nn.Identity(), layout.frozen_width + copy.width)
        self.copy = copy
        self.layout = layout

    def pool(self, state: Tensor) -> Tensor:
        return torch.cat([self.layout.frozen_features(state), self.copy(self.layout.copy_input(state))], dim=1)
