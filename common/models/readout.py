"""A frozen vision transformer's features from more than its last class token. See docs/guides/backbones.md."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.models.architecture import Architecture
from fedshift.common.models.trunk import TransformerTrunk

_DEPTHS = (2 / 3, 5 / 6)  # of the blocks that are read. Only the wide readout computes later ones.
_PARTS = 3


class MixedReadout(nn.Module):
    """The class token, the mean of the central patches, and the spread of all patches, side by side.

    If `is_wide`, the last block's class token follows them.
    Black rows and columns of patches, such as padding, are left out.
    """

    is_central: Tensor

    def __init__(self, trunk: TransformerTrunk, architecture: Architecture, is_wide: bool = False) -> None:
        super().__init__()
        self.read_after = {max(1, round(depth * len(trunk.blocks))) for depth in _DEPTHS}
        self.stem = trunk.stem
        self.is_wide = is_wide
        self.blocks = trunk.blocks if is_wide else trunk.blocks[: max(self.read_after)]
        self.norm = trunk.norm
        self.prefix = trunk.prefix
        self.width = (_PARTS + is_wide) * trunk.width
        self.side = math.isqrt(trunk.n_tokens - trunk.prefix)
        places = torch.arange(self.side)
        is_central = (places >= self.side // 4) & (places < self.side - self.side // 4)
        self.register_buffer("is_central", is_central, persistent=False)
        self.black = [(0.5 / 255 - mean) / std for mean, std in zip(architecture.mean, architecture.std, strict=True)]
        self.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        """A CPU takes one image at a time, and saves the work of its black patches. A batch only masks them."""
        if x.device.type == "cpu" and not torch.compiler.is_compiling():
            return torch.cat([self._of_one(image) for image in x.split(1)])
        is_used, is_central = self._tokens_of(x)
        return self._read(self._embed(x), is_used, is_central, is_used[:, None, None])

    def _of_one(self, x: Tensor) -> Tensor:
        is_used, is_central = self._tokens_of(x)
        used = is_used[0].nonzero()[:, 0]
        return self._read(self._embed(x)[:, used], is_used[:, used], is_central[:, used], None)

    def _embed(self, x: Tensor) -> Tensor:
        return self.stem(x.to(next(self.stem.parameters()).dtype))

    def _tokens_of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each image, which tokens are used, and which are central patches. Those are always used."""
        is_lit = (x > x.new_tensor(self.black)[:, None, None]).any(1)
        rows = is_lit.any(2).unflatten(1, (self.side, -1)).any(2) | self.is_central
        columns = is_lit.any(1).unflatten(1, (self.side, -1)).any(2) | self.is_central
        is_used = (rows[:, :, None] & columns[:, None]).flatten(1)
        is_central = (self.is_central[:, None] & self.is_central).flatten() & is_used
        prefix = torch.ones_like(is_used[:, :1]).expand(-1, self.prefix)
        return torch.cat([prefix, is_used], 1), torch.cat([~prefix, is_central], 1)

    def _read(self, state: Tensor, is_used: Tensor, is_central: Tensor, mask: Tensor | None) -> Tensor:
        readings = []
        for number, block in enumerate(self.blocks, 1):
            state = block(state, attn_mask=mask)
            if number in self.read_after:
                readings.append(self._parts(self.norm(state).float(), is_used, is_central))
        parts = torch.stack(readings).sum(0)
        if self.is_wide:
            parts = torch.cat([parts, self.norm(state[:, :1]).float()], dim=1)
        parts = F.normalize(parts, dim=2)
        return (parts * math.sqrt(parts.shape[2])).flatten(1)[:, :, None, None]  # A value is about 1, as in a token.

    def _parts(self, tokens: Tensor, is_used: Tensor, is_central: Tensor) -> Tensor:
        patches = tokens[:, self.prefix :]
        is_patch = is_used[:, self.prefix :]
        variance = _mean((patches - _mean(patches, is_patch)[:, None]).square(), is_patch)
        parts = [tokens[:, 0], _mean(tokens, is_central), (variance + 1e-12).sqrt()]
        return F.normalize(torch.stack(parts, dim=1), dim=2)


def _mean(tokens: Tensor, is_counted: Tensor) -> Tensor:
    weights = is_counted.to(tokens.dtype)
    return (tokens * weights[:, :, None]).sum(1) / weights.sum(1, keepdim=True)
