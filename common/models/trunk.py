"""The trainable part of a backbone, with one interface for transformers and convolutional networks."""

from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.errors import UserError

Part = Literal["tokens", "blocks"]


class MissingPartError(UserError):
    """A method needs a part that its backbone lacks."""


class Trunk(nn.Module):
    """`stem`, then `blocks`, then `norm`. Calling it gives one feature vector of length `width` per image.

    Blocks that `trainable-blocks` freezes are not in here: the site has already applied them to a batch.
    """

    is_transformer = False
    has_one_width = False  # whether every block gives states of the same shape

    def __init__(self, stem: nn.Module, blocks: list[nn.Module], norm: nn.Module, width: int, n_tokens: int) -> None:
        super().__init__()
        self.stem = stem
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.width, self.n_tokens = width, n_tokens
        self.frozen_blocks = 0
        self.length = 0.0  # If it has one, a call scales each feature vector to it.

    def require(self, part: Part) -> None:
        """Every backbone has features. A network that needs more of it says so as it is built."""

    def prepare_for_a_start(self) -> None:
        """A closed-form head is one on features of equal length. At this length, each value is about 1."""
        self.length = self.width**0.5

    def split_off(self, count: int) -> nn.Module:
        """Remove the stem and the first `count` blocks, and return them frozen."""
        frozen = nn.Sequential(self.stem, *self.blocks[:count]).requires_grad_(False).eval()
        self.stem = nn.Identity()
        self.blocks = self.blocks[count:]
        self.frozen_blocks = count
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
        features = self.finish(self.stem(x), 0)
        return self.length * F.normalize(features, dim=1) if self.length else features

    def pool(self, state: Tensor) -> Tensor:
        """Features from the last block's output."""
        return self.patch_mean(state)

    def patch_mean(self, state: Tensor) -> Tensor:
        """The mean over the image of any block's output."""
        return state.mean((2, 3))

    def tokens(self, x: Tensor) -> Tensor:
        """The last block's output as (batch, n_tokens, width)."""
        return self.hidden(x)[-1].flatten(2).transpose(1, 2)


class ChainTrunk(Trunk):
    """A network that ends in a pooling layer of its own."""

    def __init__(
        self,
        stem: nn.Module,
        blocks: list[nn.Module],
        pooling: nn.Module,
        width: int,
        n_tokens: int,
        channels_first: bool,
    ) -> None:
        super().__init__(stem, blocks, nn.Identity(), width, n_tokens)
        self.pooling, self.channels_first = pooling, channels_first

    def pool(self, state: Tensor) -> Tensor:
        return self.pooling(state)

    def patch_mean(self, state: Tensor) -> Tensor:
        return self._as_tokens(state).mean(1)

    def tokens(self, x: Tensor) -> Tensor:
        return self._as_tokens(self.hidden(x)[-1])

    def _as_tokens(self, state: Tensor) -> Tensor:
        return (state.movedim(1, -1) if self.channels_first else state).flatten(1, -2)


class WholeTrunk(Trunk):
    """A network that cannot be taken apart. It gives features, and is frozen or trained as a whole."""

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__(network, [], nn.Identity(), width, 0)

    def require(self, part: Part) -> None:
        raise MissingPartError(part)

    def pool(self, state: Tensor) -> Tensor:
        return state

    def patch_mean(self, state: Tensor) -> Tensor:
        raise UserError("The method needs the backbone's blocks, but this backbone gives only features.")

    def tokens(self, x: Tensor) -> Tensor:
        raise UserError("The method needs the backbone's tokens, but this backbone gives only features.")


class TransformerTrunk(Trunk):
    """A vision transformer, whose features are its first token at the end."""

    is_transformer = has_one_width = True
    has_class_token = True  # Otherwise its last block pools the others into the first.
    prefix = 1  # pooled, class, distillation and register tokens, which come before the patches at the end

    def finish(self, state: Tensor, start: int) -> Tensor:
        blocks = self.blocks[start:]
        for block in blocks[:-1]:
            state = block(state)
        return self.pool(_first_token(blocks[-1], state) if blocks else state)

    def pool(self, state: Tensor) -> Tensor:
        return self.norm(state[:, 0])

    def patch_mean(self, state: Tensor) -> Tensor:
        return state[:, self.prefix - self.n_tokens :].mean(1)

    def tokens(self, x: Tensor) -> Tensor:
        return self.norm(self.hidden(x)[-1])


def _first_token(block: Any, state: Tensor) -> Tensor:
    """What a block makes of the first token. In timm's standard block, leaving out the others saves 3/4 of the work."""
    from timm.models.vision_transformer import Attention, Block

    if type(block) is not Block or type(block.attn) is not Attention or getattr(block.attn, "gate", None):
        return block(state)
    attention = block.attn
    qkv = attention.qkv(block.norm1(state)).unflatten(-1, (3, attention.num_heads, -1))
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(attention.q_norm(query[:, :, :1]), attention.k_norm(key), value)
    token = state[:, :1] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    return token + block.ls2(block.mlp(block.norm2(token)))
