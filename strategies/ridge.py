"""Ridge regression from sums of feature statistics, shared by the closed-form methods. See docs/fedridge.md."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import Client, Images, Limit, MethodOptions, Sent, Server, Setup, Tensors, Trunk, Update

SENDS = {"statistics": Sent("the sum of the features' outer products, and each class's feature sum and count")}

RANDOM = {"backbone": "random-conv", "backbone-width": 256, "image-size": 96}
RANDOM |= {"trainable-blocks": 0, "augment": "none", "min-shard": 5}
DEMO = {**RANDOM, "backbone-width": 64, "image-size": 48}
PRETRAINED = {"image-size": 224}

# Features are multiples of 1/_GRID, so double precision adds up to 2**21 images with no rounding, in any order.
_GRID = 2**16
LOGIT_SCALE = 10  # Regression outputs lie near 0 and 1; this spreads their softmax.


class RidgeOptions(MethodOptions):
    expansion: Annotated[int, Limit(8192)] = Field(0, ge=0, le=16_384)
    ridge: Annotated[Annotated[float, Field(gt=0)] | Literal["auto"], Limit(1e9, least=1e-9)] = "auto"


class RidgeNet(nn.Module):
    """A fixed backbone, an optional fixed random layer, and a linear head."""

    projection: Tensor
    ridge: Tensor

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__()
        self.trunk = trunk
        self.register_buffer("projection", torch.randn(trunk.width, setup.options.expansion))
        self.head = nn.Linear(setup.options.expansion or trunk.width, len(setup.classes))
        self.register_buffer("ridge", torch.tensor(0.0))  # the λ behind the head, for the record
        self.requires_grad_(False)

    def features(self, x: Tensor) -> Tensor:
        """Unit-length rows, in double precision."""
        h = self.trunk(x).double()
        if self.projection.numel():
            h = F.relu(h @ self.projection.double())
        return (F.normalize(h, dim=1) * _GRID).round() / _GRID

    def forward(self, x: Tensor) -> Tensor:
        return LOGIT_SCALE * self.head(self.features(x).float())


@dataclass
class Statistics:
    """All that ridge regression needs to know about labelled features."""

    gram: Tensor  # Σ h hᵀ
    sums: Tensor  # Σ h onehot(y)ᵀ
    counts: Tensor  # Σ onehot(y)

    @classmethod
    def empty(cls, width: int, classes: int, device: torch.device | None = None) -> "Statistics":
        shapes = (width, width), (width, classes), (classes,)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    def add(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        members = F.one_hot(labels, len(self.counts)).double() * (1 if weights is None else weights[:, None])
        self.gram.addmm_(features.T, features if weights is None else features * weights[:, None])
        self.sums.addmm_(features.T, members)
        self.counts += members.sum(0)

    def as_record(self) -> Tensors:
        """The Gram matrix is symmetric, so half of it travels."""
        half = torch.cat([row[place:] for place, row in enumerate(self.gram)])
        return {"gram": half, "sums": self.sums, "counts": self.counts}

    @classmethod
    def from_record(cls, record: Tensors) -> "Statistics":
        width = len(record["sums"])
        gram = record["gram"].new_empty(width, width)
        for place, row in enumerate(record["gram"].split(list(range(width, 0, -1)))):
            gram[place, place:] = gram[place:, place] = row
        return cls(gram, record["sums"], record["counts"])


def solve(statistics: Statistics, ridge: float | Literal["auto"]) -> Tensors:
    """The head that minimises Σ‖Wh + b − onehot(y)‖² + λv‖W‖², where v is the total variance of the features.

    With "auto", λ climbs a grid of half-decades for as long as the Bayesian evidence of the training labels rises.
    """
    count = statistics.counts.sum()
    mean, shares = statistics.sums.sum(1) / count, statistics.counts / count
    scatter = torch.addr(statistics.gram, mean, mean, alpha=-float(count))
    cross = statistics.sums - torch.outer(mean, statistics.counts)
    variance = max(float(scatter.trace() / count), 1e-9)
    spread = count * (1 - shares.square().sum())  # of the one-hot labels

    @functools.cache
    def fit(strength: float) -> tuple[float, Tensor]:
        """Twice the negative log evidence per class, up to a constant, and the weights."""
        system = scatter / (strength * variance)
        system.diagonal().add_(1)
        factor = torch.linalg.cholesky(system)
        weights = torch.cholesky_solve(cross, factor) / (strength * variance)
        unexplained = (spread - (cross * weights).sum()).clamp(min=1e-12)
        return float((count - 1) * unexplained.log() + 2 * factor.diagonal().log().sum()), weights

    if ridge == "auto":
        step = -2
        for direction in (1, -1):
            while abs(step + direction) <= 8 and fit(10 ** ((step + direction) / 2))[0] < fit(10 ** (step / 2))[0]:
                step += direction
        ridge = math.pow(10, step / 2)
    weights = fit(ridge)[1]
    head = {"head.weight": weights.T, "head.bias": shares - mean @ weights, "ridge": torch.tensor(ridge)}
    return {name: tensor.float().contiguous() for name, tensor in head.items()}


def measure(model: RidgeNet, images: Images) -> Statistics:
    statistics = Statistics.empty(model.head.in_features, model.head.out_features, model.ridge.device)
    model.eval()
    for batch in images.in_order():
        statistics.add(model.features(batch.x), batch.y)
    return statistics


class UploadingClient(Client):
    def upload(self) -> Update:
        return Update(self.name, len(self.data), {"statistics": measure(self.model, self.data).as_record()})


class SummingServer(Server):
    """Adds the uploads to those that it has, and solves. Sums and head are checkpointed together."""

    options: RidgeOptions
    model: RidgeNet

    def expected(self, client: str) -> dict[str, Tensors | None]:
        classes, width = self.model.head.weight.shape
        shapes = {"gram": [width * (width + 1) // 2], "sums": [width, classes], "counts": [classes]}
        return {"statistics": {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}}

    def implausible(self, update: Update) -> str | None:
        """Sums that no images could give would spoil every later solve. The full test is slow, so only sites get it."""
        if (record := update.records.get("statistics")) is None:
            return None
        if (record["counts"] < 0).any() or record["counts"].sum() != update.examples:
            return "its class counts do not add up to its images"
        if self.settings.engine != "deployment":
            return None
        gram, sums, counts = vars(Statistics.from_record(record)).values()
        within = gram - (sums / counts.clamp(min=1)) @ sums.T  # the scatter around the class means
        within.diagonal().add_(1e-9 * update.examples)
        if gram.trace() > 1.01 * update.examples or sums[:, counts == 0].any() or torch.linalg.cholesky_ex(within).info:
            return "its statistics are not those of any images"
        return None

    def aggregate(self, updates: list[Update]) -> Tensors | None:
        records = [update.records["statistics"] for update in updates]
        total = self.state.setdefault("statistics", {name: torch.zeros_like(t) for name, t in records[0].items()})
        for record in records:
            for name, tensor in record.items():
                total[name] += tensor
        return self.weights | solve(Statistics.from_record(total), self.options.ridge)
