"""The two halves that the closed-form methods share. See docs/explanation/fedridge.md."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedshift.common.method import (
    Client,
    Images,
    Replies,
    Sent,
    Server,
    Tensors,
    Update,
    UserError,
    to_device,
)
from fedshift.strategies.closed_form.network import RidgeNet, RidgeOptions
from fedshift.strategies.closed_form.noisy_sums import SENSITIVITY, for_release, from_release
from fedshift.strategies.closed_form.solver import Statistics, solve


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


def _for_classes(record: Tensors, old: Sequence[str], new: Sequence[str]) -> Tensors:
    """The same sums for another list of classes. One that `old` lacks has no images."""

    def rearranged(rows: Tensor) -> Tensor:
        return torch.stack([rows[old.index(name)] if name in old else torch.zeros_like(rows[0]) for name in new])

    gram = rearranged(record["gram"]) if record["gram"].ndim == 2 else record["gram"]
    return {"gram": gram, "sums": rearranged(record["sums"].T).T.contiguous(), "counts": rearranged(record["counts"])}


class UploadingClient(Client):
    def upload(self) -> Update:
        is_balanced = self.settings.class_weight == "balanced"
        record = measure_by_class(self.model, self.data) if is_balanced else measure(self.model, self.data).as_record()
        if self.settings.epsilon:
            record = for_release(record)
        return Update(self.name, len(self.data), {"statistics": record})


class SummingServer(Server[RidgeOptions, RidgeNet]):
    """Adds the uploads to those that it has, and solves. Sums and head are checkpointed together."""

    closed_form = True

    def implausible(self, update: Update) -> str | None:
        record = update.records.get("statistics")
        if record and ((record["counts"] < 0).any() or record["counts"].sum() != update.examples):
            return "its class counts do not add up to its images"
        return None

    def summary_of_features(self) -> Tensors | None:
        return self.state.get("statistics")

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        for key in state.keys() & {"statistics", "released"}:
            state[key] = _for_classes(state[key], self.settings.earlier_classes, self.setup.classes)
        super().inherit(weights, state)

    def finish_stage(self, replies: Replies) -> Tensors | None:
        self._add(replies.totals["statistics"], replies.noise, sign=1)
        return self._solved()

    def withdraw(self, contributions: Sequence[tuple[Replies, Sequence[str]]]) -> list[int]:
        """A class goes with its last images, unless the user has listed it, or noise hides the counts."""
        classes = self.setup.classes
        for replies, its_classes in contributions:
            self._add(_for_classes(replies.totals["statistics"], its_classes, classes), replies.noise, sign=-1)
        kept = list(range(len(classes)))
        if not (self.settings.epsilon or self.settings.classes):
            kept = self.state["statistics"]["counts"].nonzero()[:, 0].tolist()
            self.state["statistics"] = _for_classes(self.state["statistics"], classes, [classes[k] for k in kept])
        if len(kept) < 2:
            raise UserError("Fewer than two classes would be left, so there would be no model.")
        self.weights = self._solved()
        return kept

    def _add(self, record: Tensors, noise: float, sign: int) -> None:
        """Under differential privacy the noisy sums are kept as they were released, with the size of their noise."""
        key = "released" if noise else "statistics"
        earlier = self.state.get(key, {})
        self.state[key] = {name: earlier.get(name, 0) + sign * tensor for name, tensor in record.items()}
        if noise:
            variance = float(self.state.get("noise", {}).get("deviation", 0)) ** 2 + sign * noise**2
            self.state["noise"] = {"deviation": torch.tensor(math.sqrt(variance), dtype=torch.float64)}

    def _solved(self) -> Tensors:
        if "released" not in self.state:
            return self.weights | solve(Statistics.weighted(self.state["statistics"]), self.options.ridge)
        statistics, ridge = from_release(self.state["released"], float(self.state["noise"]["deviation"]))
        self.state["statistics"] = statistics.as_record()
        return self.weights | solve(statistics, ridge if self.options.ridge == "auto" else self.options.ridge)
