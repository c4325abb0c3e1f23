"""Finding the stem, the blocks and the pooling of a network that gives one feature vector for each image."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fedshift.common.errors import UserError
from fedshift.common.models.trunk import ChainTrunk, TransformerTrunk, Trunk, WholeTrunk


def divide(network: Any, size: int) -> Trunk:
    from timm.models import ResNet, VisionTransformer

    if isinstance(network, ResNet):
        stem = nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool)
        blocks = [*network.layer1, *network.layer2, *network.layer3, *network.layer4]
        return Trunk(stem, blocks, nn.Identity(), network.num_features, math.ceil(size / 32) ** 2)
    if isinstance(network, VisionTransformer):
        return _transformer(network)
    images = torch.linspace(-2, 2, 2 * 3 * size * size).reshape(2, 3, size, size)
    features = _features_of(network.eval(), images)
    return (_chain(network, images, features) or WholeTrunk(network, features.shape[1])).train()


class _Embedding(nn.Module):
    """All that a timm transformer does before its first block."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        network.blocks = nn.Sequential()
        network.norm = nn.Identity()
        network.attn_pool = None
        network.fc_norm = nn.Identity()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network.forward_features(x)


class _PooledFirst(nn.Module):
    """The end of a transformer that pools its tokens. It puts the result before them, where a class token would be."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.block = network.blocks[-1]
        self.norm = network.norm
        self.attention, self.pooled_norm = network.attn_pool, network.fc_norm
        self.kind = network.global_pool
        self.skipped = 0 if network.pool_include_prefix else network.num_prefix_tokens

    def forward(self, state: Tensor) -> Tensor:
        from timm.models.vision_transformer import global_pool_nlc

        tokens = self.norm(self.block(state))
        patches = tokens[:, self.skipped :]
        pooled = self.attention(patches) if self.attention else global_pool_nlc(patches, self.kind, 0)
        return torch.cat([self.pooled_norm(pooled)[:, None], tokens], dim=1)


def _transformer(network: Any) -> Trunk:
    blocks = list(network.blocks)
    norm = network.norm
    prefix = network.num_prefix_tokens
    if network.global_pool != "token":
        blocks[-1] = _PooledFirst(network)
        norm = nn.Identity()
        prefix = prefix + 1
    patches = network.patch_embed.num_patches
    trunk = TransformerTrunk(_Embedding(network), blocks, norm, network.embed_dim, patches + prefix)
    trunk.prefix = prefix
    trunk.has_class_token = network.global_pool == "token"
    return trunk


@torch.no_grad()
def _features_of(network: nn.Module, images: Tensor) -> Tensor:
    try:
        features = network(images)
    except Exception as error:  # It may be the user's code.
        raise UserError(f"The backbone fails on images of {images.shape[-1]} px (see image-size): {error}") from error
    if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == len(images)):
        gives = f"the shape {tuple(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
        raise UserError(f"A backbone must give a (batch, features) tensor, but for two images this one gives {gives}.")
    return features


@torch.no_grad()
def _chain(network: nn.Module, images: Tensor, features: Tensor) -> Trunk | None:
    """Most networks just apply their parts in order, and keep their blocks in one Sequential. None for any other."""
    parts = list(network.children())
    states = [images]
    try:
        for part in parts:
            states.append(part(states[-1]))
        is_a_chain = bool(parts) and torch.equal(states[-1], features)
    except Exception:  # Parts that are not meant to follow each other fail in all kinds of ways.
        return None
    width = features.shape[1]
    ends = [place for place, state in enumerate(states) if place and _positions(state, width) > 1]
    ends = ends or [place for place, state in enumerate(states) if place and _positions(state, width)][:1]
    if not (is_a_chain and ends):
        return None
    body = parts[: ends[-1]]
    pooling = nn.Sequential(*parts[ends[-1] :])
    stacks = [part for part in body if isinstance(part, nn.Sequential)]
    stack = max(stacks, key=lambda part: sum(p.numel() for p in part.parameters()), default=None)
    if stack is None:
        stem = nn.Sequential()
        blocks = [nn.Sequential(*body)]
    else:
        place = body.index(stack)
        stem = nn.Sequential(*body[:place])
        blocks = [*stack[:-1], nn.Sequential(stack[-1], *body[place + 1 :])]
    last = states[ends[-1]]
    channels_first = last.ndim == 4 and last.shape[1] == width
    return ChainTrunk(stem, list(blocks), pooling, width, _positions(last, width), channels_first)


def _positions(state: object, width: int) -> int:
    """How many vectors as long as the features it holds for each image; 0 if it is not a map of them."""
    is_a_map = isinstance(state, Tensor) and state.ndim > 2 and width in (state.shape[1], state.shape[-1])
    return state[0].numel() // width if isinstance(state, Tensor) and is_a_map else 0
