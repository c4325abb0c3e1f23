"""SHOT's network and optimiser, on which FADE and the source-free methods build."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from torch.optim import Optimizer

from fedshift.common.method import Batch, Start, Trunk

WIDTH = 256
_TINY = 1e-9  # A row of zeros has no direction.
_NORMALISED = "parametrizations.weight.original0", "parametrizations.weight.original1"


class BottleneckNet(nn.Module):
    """A backbone, a linear bottleneck with BatchNorm, and a weight-normalised classifier."""

    class_axes = {f"classifier.{name}": 0 for name in ("bias", *_NORMALISED)}

    def __init__(self, trunk: Trunk, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(trunk, nn.Linear(trunk.width, WIDTH), nn.BatchNorm1d(WIDTH))
        self.classifier = weight_norm(nn.Linear(WIDTH, classes))

    @torch.no_grad()
    def start_from(self, start: Start) -> None:
        """The bottleneck's values are standardised, which is what an untrained BatchNorm expects."""
        trunk: Any = self.features[0]
        linear: Any = self.features[1]
        first, second = start.through(WIDTH)
        first.copy_into(linear, trunk.length)
        self.classifier.weight = second.weight.to(self.classifier.bias) + _TINY
        self.classifier.bias.copy_(second.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


def decay(progress: float) -> float:
    return (1 + 10 * progress) ** -0.75


def annealed(optimizer: Optimizer, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Pass the batches on, lowering the optimiser's rates as training advances."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for batch in batches:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * decay(batch.progress)
        yield batch
