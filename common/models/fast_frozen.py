"""A backbone's frozen blocks at the speed of the processor. docs/guides/backbones.md explains the precisions."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.models.backbone import Backbone
from fedshift.common.models.readout import MixedReadout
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
    """A CPU takes one image at a time, and so does a GPU if `alone`. Rounding then cannot depend on the others."""

    def __init__(self, backbone: Backbone, device: torch.device, precision: str, alone: bool = False) -> None:
        assert backbone.frozen is not None
        if precision == "auto":
            precision = "bf16" if has_fast_bfloat16(device) else "fp32"
        if precision == "fp32" and not (device.type == "cpu" and torch.backends.mkldnn.is_available()):
            precision = "plain"
        self.precision = precision
        self._backbone = backbone
        self._device = device
        rounding = arithmetic(device) + ("" if precision == "plain" else f"-{precision}")
        self._is_alone_on_a_gpu = alone and device.type != "cpu"
        self.fingerprint = f"{backbone.fingerprint}-{rounding}" + ("-alone" if self._is_alone_on_a_gpu else "")
        self._blocks = backbone.frozen if precision == "plain" else copy.deepcopy(backbone.frozen)
        self._looks_for_black = any(isinstance(module, MixedReadout) for module in self._blocks.modules())
        if precision == "bf16":
            self._blocks.bfloat16()
        if precision == "fp32":
            for module in self._blocks.modules():
                if type(module) is nn.Linear:
                    module.__class__ = _OneDnnLinear

    def __call__(self, pixels: Tensor) -> Tensor:
        if self._device.type != "cpu" and not self._is_alone_on_a_gpu:
            return self._compute(pixels)
        if (threads := torch.get_num_threads()) == 1 or self._is_alone_on_a_gpu:
            return torch.cat([self._compute(image) for image in pixels.split(1)])
        try:  # A thread for each image is faster than all the threads for one.
            with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                return torch.cat(list(pool.map(self._compute, pixels.split(1))))
        finally:
            torch.set_num_threads(threads)

    @torch.no_grad()
    def _compute(self, pixels: Tensor) -> Tensor:
        architecture = self._backbone.architecture
        x = normalise(pixels, architecture.mean, architecture.std)
        if self.precision == "bf16" and not self._looks_for_black:  # That needs exact pixels, and rounds them itself.
            x = x.bfloat16()
        with torch.autocast(self._device.type, enabled=False):  # A loss may ask for images under mixed precision.
            return self._blocks(x)
