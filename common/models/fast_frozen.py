"""A backbone's frozen blocks at the speed of the processor. docs/guides/backbones.md explains the precisions."""

import copy
import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.models.backbone import Backbone
from fedshift.common.training.devices import arithmetic, has_fast_bfloat16
from fedshift.common.training.pixels import normalise


class _OneDnnLinear(nn.Linear):
    """PyTorch's default for a float32 product leaves the wide instructions of some CPUs unused. oneDNN uses them."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to_mkldnn(), *self.converted).to_dense()

    @functools.cached_property
    def converted(self) -> list[Tensor]:
        return [tensor.to_mkldnn() for tensor in (self.weight, self.bias) if tensor is not None]


class FastFrozen:
    def __init__(self, backbone: Backbone, device: torch.device, precision: str) -> None:
        assert backbone.frozen is not None
        if precision == "auto":
            precision = "bf16" if has_fast_bfloat16(device) else "fp32"
        if precision == "fp32" and not (device.type == "cpu" and torch.backends.mkldnn.is_available()):
            precision = "plain"
        self.precision = precision
        self._backbone = backbone
        self._device = device
        rounding = arithmetic(device) + ("" if precision == "plain" else f"-{precision}")
        self.fingerprint = f"{backbone.fingerprint}-{rounding}"
        self._blocks = backbone.frozen if precision == "plain" else copy.deepcopy(backbone.frozen)
        if precision == "bf16":
            self._blocks.bfloat16()
        if precision == "fp32":
            for module in self._blocks.modules():
                if type(module) is nn.Linear:
                    module.__class__ = _OneDnnLinear

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """On a CPU, one image at a time: rounding then cannot depend on which images are computed together."""
        groups = pixels.split(1 if self._device.type == "cpu" else len(pixels))
        with torch.autocast(self._device.type, enabled=False):  # A loss may ask for images under mixed precision.
            return torch.cat([self._compute(group) for group in groups])

    def _compute(self, pixels: Tensor) -> Tensor:
        architecture = self._backbone.architecture
        x = normalise(pixels, architecture.mean, architecture.std)
        return self._blocks(x.bfloat16() if self.precision == "bf16" else x)
