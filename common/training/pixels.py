"""From stored 8-bit pixels to a network's input, a whole batch at a time."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.config.groups import Augment
from fedshift.common.training.devices import to_device

SMALL = 64  # Images up to this side are padded before a random crop; larger ones are stored with a margin.


def stored_side(image_size: int, augment: Augment) -> int:
    return image_size if augment == "none" or image_size <= SMALL else round(image_size * 256 / 224)


def centre_crop(pixels: Tensor, size: int) -> Tensor:
    start = (pixels.shape[1] - size) // 2
    return pixels[:, start : start + size, start : start + size]


def random_crop(pixels: Tensor, size: int, flip: bool) -> Tensor:
    """Crop each image of a (batch, height, width, 3) tensor at its own place, and mirror about half if asked."""
    if pixels.shape[1] == size:
        pixels = F.pad(pixels, (0, 0, *[size // 8] * 4))
    count, side = pixels.shape[:2]
    rows, columns = torch.randint(side - size + 1, (2, count, 1)) + torch.arange(size)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    starts = (rows + side * torch.arange(count)[:, None]) * side  # of each row, among all the batch's pixels
    starts, columns = to_device(torch.stack([starts, columns]), pixels.device)
    places = starts[:, :, None] + columns[:, None, :]  # One index is several times faster than three.
    return pixels.reshape(-1, 3).index_select(0, places.flatten()).view(count, size, size, 3)


def normalise(pixels: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    """Return (batch, 3, height, width) floats, which keep the channels-last layout that convolutions like."""
    shift, scale = to_device(torch.from_numpy(_along_a_line(mean, std, pixels.shape[2])), pixels.device)
    lines = pixels.flatten(2).to(torch.float32, copy=True)  # Whole lines vectorise, where three channels do not.
    return lines.sub_(shift).div_(scale).view(pixels.shape).permute(0, 3, 1, 2)


@cache
def _along_a_line(mean: tuple[float, ...], std: tuple[float, ...], width: int) -> np.ndarray:
    return np.tile(np.array([mean, std], np.float32) * 255, width)
