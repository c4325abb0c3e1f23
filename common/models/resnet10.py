"""ResNet10, trained from scratch: four stages of one basic block each."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.models.trunk import Trunk
from fedshift.common.training.pixels import SMALL


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _subsample(x: Tensor, stride: int) -> Tensor:
    """The shortcut's stride. It cannot be left to the 1×1 convolution: on a CPU, PyTorch's backward pass of that
    corrupts memory when a channels-last input has very few channels (seen with 4, in version 2.14).

    Pooling keeps the gradient channels-last, where slicing does not, and that makes a bfloat16 step a quarter faster.
    Both give the same bits, and float32 gains nothing from it.
    """
    if stride > 1 and x.dtype == torch.bfloat16:
        return F.avg_pool2d(x, 1, stride)
    return x[:, :, ::stride, ::stride]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, 1)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(_subsample(x, self.stride))
        return F.relu(self.second(F.relu(self.first(x), inplace=True)) + shortcut, inplace=True)


def resnet10(width: int, image_size: int) -> Trunk:
    """At width 64, a 32 px image gives 512×4×4 and a 224 px image gives 512×7×7."""
    if image_size <= SMALL:
        stem = nn.Sequential(_convolution(3, width, 3, 1), nn.ReLU(inplace=True))
        stride = 8
    else:
        stem = nn.Sequential(_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        stride = 32
    blocks: list[nn.Module] = [BasicBlock(width, width, 1)]
    blocks += [BasicBlock(width * scale, width * scale * 2, 2) for scale in (1, 2, 4)]
    return Trunk(stem, blocks, nn.Identity(), 8 * width, math.ceil(image_size / stride) ** 2)
