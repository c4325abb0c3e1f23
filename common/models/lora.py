"""Low-rank adapters (Hu et al., ICLR 2022). See docs/guides/backbones.md."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.errors import UserError
from fedshift.common.models.trunk import Trunk
from fedshift.common.protocol.records import Tensors

_DOWN, _UP = "lora_down", "lora_up"


class AdaptedLinear(nn.Module):
    """A frozen linear layer, under its own names, plus the product of two thin matrices."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        bound = 1 / math.sqrt(layer.in_features)
        self.lora_down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_down), self.lora_up)


def add_adapters(trunk: Trunk, rank: int) -> None:
    """Freeze the trunk, and give each linear layer of its blocks an adapter."""
    if not (trunk.is_transformer and trunk.blocks):
        raise UserError("lora-rank needs a vision transformer as the backbone, with trainable-blocks=1 or more.")
    trunk.requires_grad_(False)
    for owner in list(trunk.blocks.modules()):
        for name, layer in owner.named_children():
            if type(layer) is nn.Linear:
                setattr(owner, name, AdaptedLinear(layer, rank))


def is_of_an_adapter(name: str) -> bool:
    return name.endswith((f".{_DOWN}", f".{_UP}"))


def merged(weights: Tensors) -> Tensors:
    """The weights of the same network without adapters."""
    plain = {name: tensor for name, tensor in weights.items() if not is_of_an_adapter(name)}
    for layer in (name.removesuffix(_UP) for name in weights if name.endswith(f".{_UP}")):
        plain[f"{layer}weight"] = weights[f"{layer}weight"] + weights[layer + _UP] @ weights[layer + _DOWN]
    return plain
