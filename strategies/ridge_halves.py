"""The two halves that the closed-form methods share. See docs/fedridge.md."""

import math

import torch

from fedshift.common.method import (
    Client,
    Images,
    Replies,
    Sent,
    Server,
    Tensors,
    Update,
    to_device,
)
from fedshift.strategies.ridge import RidgeNet, RidgeOptions
from fedshift.strategies.ridge_noise import SENSITIVITY, for_release, from_release
from fedshift.strategies.ridge_solver import Statistics, solve


def measure(model: RidgeNet, images: Images) -> Statistics:
    statistics = Statistics.empty(model.head.in_features, model.head.out_features, model.ridge.device)
    model.eval()
    for batch in images.in_order():
        shares = None if images.shares is None else to_device(images.shares[batch.index], batch.x.device)
        statistics.add(model.features(batch.x), batch.y, shares)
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
STATISTICS = {"statistics": Sent(_REVEALS, reduce="sum", like=_shapes, audit=_audit, sensitivity=SENSITIVITY)}


class UploadingClient(Client):
    def upload(self) -> Update:
        is_balanced = self.settings.class_weight == "balanced"
        record = measure_by_class(self.model, self.data) if is_balanced else measure(self.model, self.data).as_record()
        return Update(
            self.name, len(self.data), {"statistics": for_release(record) if self.settings.epsilon else record}
        )


class SummingServer(Server[RidgeOptions, RidgeNet]):
    """Adds the uploads to those that it has, and solves. Sums and head are checkpointed together."""

    def implausible(self, update: Update) -> str | None:
        record = update.records.get("statistics")
        if record and ((record["counts"] < 0).any() or record["counts"].sum() != update.examples):
            return "its class counts do not add up to its images"
        return None

    def finish_stage(self, replies: Replies) -> Tensors | None:
        total, key = replies.totals["statistics"], "released" if replies.noise else "statistics"
        for name, earlier in self.state.get(key, {}).items():
            total[name] += earlier
        self.state[key] = total
        if not replies.noise:
            return self.weights | solve(Statistics.weighted(total), self.options.ridge)
        noise = math.hypot(replies.noise, float(self.state.get("noise", {}).get("deviation", 0)))
        statistics, ridge = from_release(total, noise)
        self.state["noise"] = {"deviation": torch.tensor(noise, dtype=torch.float64)}
        self.state["statistics"] = statistics.as_record()
        return self.weights | solve(statistics, ridge if self.options.ridge == "auto" else self.options.ridge)
