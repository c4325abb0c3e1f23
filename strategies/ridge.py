"""The network and the two halves that the closed-form methods share. See docs/fedridge.md."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.method import (
    Client,
    Images,
    Limit,
    MethodOptions,
    Replies,
    Sent,
    Server,
    Setup,
    Tensors,
    Trunk,
    Update,
    UserError,
)
from fedshift.strategies.ridge_solver import Statistics, solve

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
    patches: bool = False


class RidgeNet(nn.Module):
    """A fixed backbone, an optional fixed random layer, and a linear head."""

    projection: Tensor
    ridge: Tensor

    def __init__(self, trunk: Trunk, setup: Setup) -> None:
        super().__init__()
        self.trunk = trunk
        self.patches = setup.options.patches
        if self.patches and not trunk.is_transformer:
            raise UserError("patches=true needs a transformer as the backbone.")
        width = trunk.width * (2 if self.patches else 1)
        self.register_buffer("projection", torch.randn(width, setup.options.expansion))
        self.head = nn.Linear(setup.options.expansion or width, len(setup.classes))
        if setup.settings.class_weight == "balanced" and 4 * len(setup.classes) * self.head.in_features**2 > 2**30:
            raise UserError(
                "With class-weight=balanced an upload would be above the limit of 1 GiB. Use fewer features."
            )
        self.register_buffer("ridge", torch.tensor(0.0))  # the λ behind the head, for the record
        self.requires_grad_(False)

    def features(self, x: Tensor) -> Tensor:
        """Unit-length rows, in double precision."""
        h = (self._with_patches(x) if self.patches else self.trunk(x)).double()
        if self.projection.numel():
            h = F.relu(h @ self.projection.double())
        return (F.normalize(h, dim=1) * _GRID).round() / _GRID

    def _with_patches(self, x: Tensor) -> Tensor:
        """The class token and the mean patch token, at equal lengths."""
        tokens = self.trunk.tokens(x)
        return torch.cat([F.normalize(tokens[:, 0], dim=1), F.normalize(self.trunk.patch_mean(tokens), dim=1)], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return LOGIT_SCALE * self.head(self.features(x).float())


def measure(model: RidgeNet, images: Images) -> Statistics:
    statistics = Statistics.empty(model.head.in_features, model.head.out_features, model.ridge.device)
    model.eval()
    for batch in images.in_order():
        statistics.add(model.features(batch.x), batch.y)
    return statistics


def measure_by_class(model: RidgeNet, images: Images) -> Tensors:
    """Class weights depend on all the sites' counts, so each class has a Gram matrix, and the server weighs them."""
    members = [(images.labels == label).nonzero()[:, 0] for label in torch.arange(model.head.out_features)]
    records = [measure(model, images.subset(index)).as_record() for index in members]
    stacked = {name: torch.stack([record[name] for record in records]) for name in records[0]}
    return {"gram": stacked["gram"], "sums": stacked["sums"].sum(0), "counts": stacked["counts"].sum(0)}


def _shapes(server: "SummingServer", client: str) -> Tensors:
    classes, width = server.model.head.weight.shape
    shapes = {"gram": [width * (width + 1) // 2], "sums": [width, classes], "counts": [classes]}
    if server.settings.class_weight == "balanced":
        shapes["gram"].insert(0, classes)
    return {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}


def _audit(record: Tensors, images: int) -> str | None:
    """Sums that no images could give would spoil every later solve."""
    if record["gram"].ndim == 2:
        masks = torch.eye(len(record["counts"]), dtype=torch.float64)
        parts = [
            {"gram": g, "sums": record["sums"] * m, "counts": record["counts"] * m}
            for g, m in zip(record["gram"], masks, strict=True)
        ]
        return next(filter(None, (_audit(part, max(1, int(part["counts"].sum()))) for part in parts)), None)
    gram, sums, counts = vars(Statistics.from_record(record)).values()
    within = gram - (sums / counts.clamp(min=1)) @ sums.T  # the scatter around the class means
    within.diagonal().add_(1e-9 * images)
    if gram.trace() > 1.01 * images or sums[:, counts == 0].any() or torch.linalg.cholesky_ex(within).info:
        return "its statistics are not those of any images"
    return None


_REVEALS = "the sum of the features' outer products, and each class's feature sum and count"
STATISTICS = {"statistics": Sent(_REVEALS, reduce="sum", like=_shapes, audit=_audit)}


class UploadingClient(Client):
    def upload(self) -> Update:
        if self.settings.class_weight == "balanced":
            return Update(self.name, len(self.data), {"statistics": measure_by_class(self.model, self.data)})
        return Update(self.name, len(self.data), {"statistics": measure(self.model, self.data).as_record()})


class SummingServer(Server[RidgeOptions, RidgeNet]):
    """Adds the uploads to those that it has, and solves. Sums and head are checkpointed together."""

    def implausible(self, update: Update) -> str | None:
        record = update.records.get("statistics")
        if record and ((record["counts"] < 0).any() or record["counts"].sum() != update.examples):
            return "its class counts do not add up to its images"
        return None

    def finish_stage(self, replies: Replies) -> Tensors | None:
        total = replies.totals["statistics"]
        for name, earlier in self.state.get("statistics", {}).items():
            total[name] += earlier
        self.state["statistics"] = total
        return self.weights | solve(Statistics.weighted(total), self.options.ridge)
