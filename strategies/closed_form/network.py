"""The network and the presets that the closed-form methods share. See docs/explanation/fedridge.md."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    Before,
    Limit,
    MethodOptions,
    Setup,
    Start,
    Trunk,
    UserError,
    on_grid,
)

RANDOM = {"backbone": "random-conv", "backbone-width": 256, "image-size": 96}
RANDOM |= {"trainable-blocks": 0, "augment": "none", "min-shard": 5}
DEMO = {**RANDOM, "backbone-width": 64, "image-size": 48}
PRETRAINED = {"image-size": 224}
PRIVATE = {"backbone-width": 32, "expansion": 0, "cv-folds": 1}  # The noise grows with the number of values.

LOGIT_SCALE = 10  # Regression outputs lie near 0 and 1; this spreads their softmax.


class RidgeOptions(MethodOptions):
    expansion: Annotated[int, Limit(8192)] = Field(0, ge=0, le=16_384)
    ridge: Annotated[Annotated[float, Field(gt=0)] | Literal["auto"], Limit(1e9, least=1e-9)] = "auto"
    patches: bool = False
    cv_folds: Annotated[int, Before(1), Limit(10)] = Field(1, ge=1)
    gram_by_class: Annotated[bool, Before(True)] = False


def has_gram_by_class(setup: Setup) -> bool:
    return setup.settings.class_weight == "balanced" and setup.options.gram_by_class and not setup.settings.study


def fold_count(setup: Setup) -> int:
    """The folds of a comparison take the place of the method's own."""
    if setup.settings.study:
        return setup.settings.folds or 1
    return 1 if has_gram_by_class(setup) else setup.options.cv_folds


def gram_axes(setup: Setup) -> list[int]:
    """Those along which an upload has several Gram matrices."""
    count = len(setup.classes) if has_gram_by_class(setup) else fold_count(setup)
    return [count] if count > 1 else []


def expanded(features: Tensor, projection: Tensor) -> Tensor:
    """Through the random layer, unless that has no outputs."""
    return F.relu(features.double() @ projection.double()) if projection.numel() else features


def unit_rows(features: Tensor) -> Tensor:
    """In double precision, and rounded so that their sums are exact."""
    h = F.normalize(features.double(), dim=1)
    if h.requires_grad:  # Rounding has no gradient, so that of the unrounded values passes through.
        return on_grid(h.detach()) + (h - h.detach())
    return on_grid(h)


class RidgeNet(nn.Module):
    """A fixed backbone, an optional fixed random layer, and a linear head."""

    projection: Tensor
    ridge: Tensor
    class_axes = {"head.weight": 0, "head.bias": 0}

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__()
        self.trunk = trunk
        self.patches = setup.options.patches and setup.settings.readout == "last"  # The others have them.
        if self.patches and not trunk.is_transformer:
            raise UserError("patches=true needs a transformer as the backbone.")
        width = trunk.width * (2 if self.patches else 1)
        self.register_buffer("projection", torch.randn(width, setup.options.expansion))
        self.head = nn.Linear(setup.options.expansion or width, len(setup.classes))
        if 4 * math.prod(gram_axes(setup)) * self.head.in_features**2 > 2**30:
            raise UserError("An upload would be above the limit of 1 GiB. Use fewer features.")
        if setup.settings.epsilon and setup.options.cv_folds > 1:
            raise UserError("Each fold's sums would need noise of their own, so an epsilon needs cv-folds=1.")
        self.register_buffer("ridge", torch.tensor(0.0))  # the λ behind the head, for the record
        self.requires_grad_(False)

    def features(self, x: Tensor) -> Tensor:
        """Unit-length rows, in double precision."""
        return unit_rows(expanded(self._with_patches(x) if self.patches else self.trunk(x), self.projection))

    def _with_patches(self, x: Tensor) -> Tensor:
        """The class token and the mean patch token, at equal lengths."""
        tokens = self.trunk.tokens(x)
        return torch.cat([F.normalize(tokens[:, 0], dim=1), F.normalize(self.trunk.patch_mean(tokens), dim=1)], dim=1)

    def start_from(self, start: Start) -> None:
        start.head.scaled(1 / LOGIT_SCALE).copy_into(self.head)

    def forward(self, x: Tensor) -> Tensor:
        return LOGIT_SCALE * self.head(self.features(x).float())
