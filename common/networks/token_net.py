"""The default network for incremental methods: Eq. 12 to 14 of arXiv:2405.13900v1."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.models.trunk import Trunk

HEADS = 4


class AttentionBlock(nn.Module):
    """Eq. 13: I′ = LN(MHSA(I)), then LN(I′ + MLP(I′)). As in the paper, no skip goes around the attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, rows: slice = slice(None), prefix: Tensor | None = None) -> Tensor:
        """The output at `rows` only. A (batch, length, 2 × width) `prefix` joins the keys and the values."""
        key_value = self.key_value(tokens)
        if prefix is not None:
            key_value = torch.cat([prefix, key_value], dim=1)
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query(tokens[:, rows]), *key_value.chunk(2, dim=-1))
        )
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        attended = self.attention_norm(self.output(mixed))
        return self.norm(attended + self.mlp(attended))


class TokenNet(nn.Module):
    """A backbone, a frozen random tokeniser, one attention block and a linear classifier."""

    tokeniser: Tensor
    class_axes = {"classifier.weight": 0, "classifier.bias": 0}

    def __init__(self, trunk: Trunk, width: int, classes: int) -> None:
        super().__init__()
        trunk.require("tokens")
        self.trunk, self.width = trunk, width
        self.register_buffer("tokeniser", nn.Linear(trunk.width, width).weight.detach())  # a 1×1 convolution
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, trunk.n_tokens + 1, width))
        self.block = AttentionBlock(width)
        self.classifier = nn.Linear(width, classes)

    def embed(self, x: Tensor) -> Tensor:
        """Eq. 12: the class token and the patch tokens, as (batch, n + 1, width)."""
        patches = F.linear(self.trunk.tokens(x), self.tokeniser)
        return torch.cat([self.class_token.expand(x.shape[0], -1, -1), patches], dim=1) + self.positions

    def classify(
        self, tokens: Tensor, prompts: Tensor | None = None, *, rows: slice = slice(1), prefix: Tensor | None = None
    ) -> Tensor:
        """Eq. 14: logits from the mean output at `rows` of [class token; prompts; patches].

        `prompts` are (batch, length, width), or (length, width) to give every image the same ones.
        """
        if prompts is not None:
            tokens = torch.cat([tokens[:, :1], prompts.expand(tokens.shape[0], -1, -1), tokens[:, 1:]], dim=1)
        return self.classifier(self.block(tokens, rows, prefix).mean(1))

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.embed(x))
