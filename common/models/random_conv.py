"""A backbone that is neither trained nor downloaded: seeded random convolutions over maps of edges and colour."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.config.settings import Settings
from fedshift.common.training.seeds import generator

_ORIENTATIONS, _COLOURS = 8, 3
_CELL = 4  # pixels to a cell of the maps
_WINDOW = 4  # cells to a side of a random filter
_SMALLEST = 48  # Smaller images are enlarged, so that a filter fits several times at half the size.
_FLAT = 0.06  # Windows with less contrast than this are not scaled up to full strength.
_THRESHOLD = 0.5


class RandomConv(nn.Module):
    """At full and half size: `backbone-width` filters, each thresholded and averaged over the four quadrants.

    Nothing is derived from data, so every site computes the same function whichever domains came before.
    """

    edges: Tensor
    colours: Tensor
    filters: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.mirror = settings.mirror
        self.width = 8 * settings.backbone_width
        offsets = torch.arange(-2.0, 3.0, dtype=torch.float64)
        angles = torch.arange(_ORIENTATIONS, dtype=torch.float64)[:, None, None, None] * math.pi / _ORIENTATIONS
        bell = torch.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * 0.7**2))
        edges = bell * (angles.cos() * offsets + angles.sin() * offsets[:, None])  # derivatives of a Gaussian
        self.register_buffer("edges", (edges / edges.abs().sum((2, 3), keepdim=True)).round(decimals=6).float())
        opponents = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]])
        self.register_buffer("colours", 0.15 * opponents[:, :, None, None])

        shape = 2, settings.backbone_width, _ORIENTATIONS + _COLOURS, _WINDOW, _WINDOW
        filters = generator(settings.seed, "filters").standard_normal(shape) / math.sqrt(math.prod(shape[2:]))
        filters[:, :, :_ORIENTATIONS] -= filters[:, :, :_ORIENTATIONS].mean((2, 3, 4), keepdims=True)
        self.register_buffer("filters", torch.from_numpy(filters).float())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] < _SMALLEST:
            x = F.interpolate(x, _SMALLEST, mode="bilinear")
        views = torch.cat([x, x.flip(3)]) if self.mirror else x
        scales = [self._respond(views, self.filters[0]), self._respond(F.avg_pool2d(views, 2), self.filters[1])]
        pooled = [F.normalize(responses.unflatten(0, (1 + self.mirror, -1)).sum(0), dim=1) for responses in scales]
        return torch.cat(pooled, dim=1)[:, :, None, None]

    def _respond(self, x: Tensor, filters: Tensor) -> Tensor:
        energy = F.conv2d(F.pad(x.mean(1, keepdim=True), [2] * 4, mode="replicate"), self.edges).abs()
        energy = 3 * (energy - energy.mean(1, keepdim=True)).relu()  # Only the dominant orientations remain.
        edges = F.avg_pool2d(energy, _CELL + 2, _CELL, padding=1).sqrt()
        colours = F.conv2d(F.avg_pool2d(x, _CELL), self.colours)
        maps = torch.cat([edges, colours], dim=1).contiguous(memory_format=torch.channels_last)

        # The filters ignore a window's mean edge strength, so its contrast leaves that out too.
        level = F.avg_pool2d(edges.mean(1, keepdim=True), _WINDOW, 1)
        power = F.avg_pool2d(maps.square().mean(1, keepdim=True), _WINDOW, 1)
        contrast = (power - level.square() * _ORIENTATIONS / maps.shape[1] + _FLAT**2).sqrt()
        responses = F.conv2d(maps, filters).div_(contrast).sub_(_THRESHOLD).relu_()
        return F.adaptive_avg_pool2d(responses, 2).flatten(1).sqrt()
