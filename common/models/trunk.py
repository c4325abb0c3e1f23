"""The trainable part of a backbone, with one interface for transformers and convolutional networks."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F


class Trunk(nn.Module):
    """`stem`, then `blocks`, then `norm`. Calling it gives one feature vector of length `width` per image.

    Blocks that `trainable-blocks` freezes are not in here: the site has already applied them to a batch.
    """

    is_transformer = False

    def __init__(self, stem: nn.Module, blocks: list[nn.Module], norm: nn.Module, width: int, n_tokens: int) -> None:
        super().__init__()
        self.stem, self.blocks, self.norm = stem, nn.ModuleList(blocks), norm
        self.width, self.n_tokens = width, n_tokens
        self.frozen_blocks = 0

    def split_off(self, count: int) -> nn.Module:
        """Remove the stem and the first `count` blocks, and return them frozen."""
        frozen = nn.Sequential(self.stem, *self.blocks[:count]).requires_grad_(False).eval()
        self.stem, self.blocks, self.frozen_blocks = nn.Identity(), self.blocks[count:], count
        return frozen

    def hidden(self, x: Tensor) -> list[Tensor]:
        """The input of the first trainable block, followed by the output of each."""
        states = [self.stem(x)]
        for block in self.blocks:
            states.append(block(states[-1]))
        return states

    def finish(self, state: Tensor, start: int) -> Tensor:
        """Features from the input of trainable block `start`, counted from 0."""
        for block in self.blocks[start:]:
            state = block(state)
        return self.pool(state)

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.stem(x), 0)

    def pool(self, state: Tensor) -> Tensor:
        """Features from the last block's output."""
        return self.patch_mean(state)

    def patch_mean(self, state: Tensor) -> Tensor:
        """The mean over the image of any block's output."""
        return state.mean((2, 3))

    def tokens(self, x: Tensor) -> Tensor:
        """The last block's output as (batch, n_tokens, width)."""
        return self.hidden(x)[-1].flatten(2).transpose(1, 2)


class TransformerTrunk(Trunk):
    """A vision transformer, whose features are its final class token."""

    is_transformer = True
    prefix = 1  # class, distillation and register tokens, which come before the patches

    def finish(self, state: Tensor, start: int) -> Tensor:
        blocks = self.blocks[start:]
        for block in blocks[:-1]:
            state = block(state)
        return self.pool(_class_token_only(blocks[-1], state) if blocks else state)

    def pool(self, state: Tensor) -> Tensor:
        return self.norm(state[:, 0])

    def patch_mean(self, state: Tensor) -> Tensor:
        return state[:, self.prefix :].mean(1)

    def tokens(self, x: Tensor) -> Tensor:
        return self.norm(self.hidden(x)[-1])


def _class_token_only(block: Any, state: Tensor) -> Tensor:
    """What a timm block makes of the first token. Leaving out the others saves three quarters of its work."""
    attention = block.attn
    qkv = attention.qkv(block.norm1(state)).unflatten(-1, (3, attention.num_heads, -1))
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(attention.q_norm(query[:, :, :1]), attention.k_norm(key), value)
    token = state[:, :1] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    return token + block.ls2(block.mlp(block.norm2(token)))
