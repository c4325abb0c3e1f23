"""Arithmetic on a model's weights."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from fedshift.common.wire import Tensors

Module = TypeVar("Module", bound=nn.Module)


def average(models: Sequence[Tensors], shares: Sequence[float] | None = None) -> Tensors:
    """The weighted mean, BatchNorm statistics included. Integer and boolean tensors take their maximum.

    Sums are in double precision, so a tensor on which all models agree comes back unchanged.
    """
    shares = [1.0] * len(models) if shares is None else shares
    mean = {}
    for name, first in models[0].items():
        if first.is_floating_point():
            total = torch.zeros_like(first, dtype=torch.float64)
            for model, share in zip(models, shares, strict=True):
                total += model[name].double() * share
            mean[name] = (total / sum(shares)).to(first.dtype)
        else:
            mean[name] = torch.stack([model[name] for model in models]).amax(0)
    return mean


def select(weights: Tensors, *prefixes: str) -> Tensors:
    """The tensors whose names start with one of the prefixes."""
    return {name: tensor for name, tensor in weights.items() if name.startswith(prefixes)}


def frozen_copy(model: Module, weights: Tensors | None = None) -> Module:
    """A teacher: a copy in evaluation mode that takes no gradient, with other weights if they are given."""
    twin = copy.deepcopy(model).eval().requires_grad_(False)
    if weights is not None:
        twin.load_state_dict(weights)
    return twin
