"""Arithmetic on a model's weights."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedshift.common.protocol.records import Tensors

Module = TypeVar("Module", bound=nn.Module)

_TABLES = dict, OrderedDict, set


class RunningSum:
    """Floats are added in double precision, and come back in their own."""

    def __init__(self) -> None:
        self._totals: Tensors = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._shares: float = 0

    def add(self, tensors: Tensors, share: float = 1) -> None:
        self._dtypes = self._dtypes or {name: tensor.dtype for name, tensor in tensors.items()}
        self._shares = self._shares + share
        for name, dtype in self._dtypes.items():
            tensor = tensors[name]
            if not dtype.is_floating_point:
                self._totals[name] = self._with_whole_numbers(self._totals.get(name), tensor)
                continue
            if name not in self._totals:
                self._totals[name] = torch.zeros_like(tensor, dtype=torch.float64)
            self._totals[name] += tensor.double() if share == 1 else tensor.double() * share

    def _with_whole_numbers(self, total: Tensor | None, tensor: Tensor) -> Tensor:
        return tensor.to(torch.int64, copy=True) if total is None else total + tensor

    def _finished(self, total: Tensor) -> Tensor:
        return total

    def result(self) -> Tensors:
        return {
            name: self._finished(total).to(self._dtypes[name]) if total.is_floating_point() else total
            for name, total in self._totals.items()
        }


class RunningMean(RunningSum):
    def _with_whole_numbers(self, total: Tensor | None, tensor: Tensor) -> Tensor:
        return tensor.clone() if total is None else torch.maximum(total, tensor)

    def _finished(self, total: Tensor) -> Tensor:
        return total / self._shares


def average(models: Sequence[Tensors], shares: Sequence[float] | None = None) -> Tensors:
    """The weighted mean, BatchNorm statistics included. Integer and boolean tensors take their maximum.

    Sums are in double precision, so a tensor on which all models agree comes back unchanged.
    """
    mean = RunningMean()
    for model, share in zip(models, [1.0] * len(models) if shares is None else shares, strict=True):
        mean.add(model, share)
    return mean.result()


def select(weights: Tensors, *prefixes: str) -> Tensors:
    """The tensors whose names start with one of the prefixes."""
    return {name: tensor for name, tensor in weights.items() if name.startswith(prefixes)}


def copy_of(model: Module) -> Module:
    """A deep copy. Most of its time would go into the dozen empty tables of hooks that every module has."""
    tables = [value for module in model.modules() for value in vars(module).values() if type(value) in _TABLES]
    return copy.deepcopy(model, {id(table): type(table)() for table in tables if not table})


def frozen_copy(model: Module, weights: Tensors | None = None) -> Module:
    """A teacher: a copy in evaluation mode that takes no gradient, with other weights if they are given."""
    twin = copy_of(model).eval().requires_grad_(False)
    if weights is not None:
        twin.load_state_dict(weights)
    return twin
