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
    Statistics,
    Tensors,
    Update,
    UserError,
    folds_in,
    stacked,
    to_device,
    total,
)
from fedshift.strategies.closed_form.network import RidgeNet, RidgeOptions, fold_count, gram_axes, has_gram_by_class
from fedshift.strategies.closed_form.noisy_sums import SENSITIVITY, for_release, from_release
from fedshift.strategies.closed_form.solver import as_weights, head_from


def measure(model: RidgeNet, images: Images, parts: Tensor, count: int) -> list[Statistics]:
    """The sums of each of `count` parts. `parts` says which each image is in."""
    width, classes = model.head.in_features, model.head.out_features
    statistics = [Statistics.empty(width, classes, model.ridge.device) for _ in range(count)]
    model.eval()
    for batch in images.in_order():
        features = model.features(batch.x)
        for part in parts[batch.index].unique().tolist():
            members = (parts[batch.index] == part).nonzero()[:, 0]
            shares = None if images.shares is None else to_device(images.shares[batch.index[members]], batch.x.device)
            statistics[part].add(features[members], batch.y[members], shares)
    return statistics


def _shapes(server: "SummingServer", client: str) -> Tensors:
    classes, width = server.model.head.weight.shape
    axes = gram_axes(server.setup)
    folds = [] if has_gram_by_class(server.setup) else axes
    shapes = {"gram": [*axes, width * (width + 1) // 2], "sums": [*folds, width, classes], "counts": [*folds, classes]}
    return {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}


def _audit(record: Tensors, images: int) -> str | None:
    """Sums that no images could give would spoil every later solve."""
    if record["gram"].ndim > record["counts"].ndim:  # It has a Gram matrix for each class.
        masks = torch.eye(len(record["counts"]), dtype=torch.float64)
        record = record | {"sums": record["sums"] * masks[:, None], "counts": record["counts"] * masks}
    return None if all(map(_is_possible, folds_in(record))) else "its statistics are not those of any images"


def _is_possible(statistics: Statistics) -> bool:
    images = max(1, int(statistics.counts.sum()))
    within = statistics.within_classes
    within.diagonal().add_(1e-9 * images)
    has_strays = statistics.sums[:, statistics.counts == 0].any()
    return not (statistics.gram.trace() > 1.01 * images or has_strays or torch.linalg.cholesky_ex(within).info)


_REVEALS = "the sum of the features' outer products, and each class's feature sum and count, by fold"
STATISTICS = {"statistics": Sent(_REVEALS, reduce="sum", like=_shapes, audit=_audit, sensitivity=SENSITIVITY)}


def _for_classes(record: Tensors, old: Sequence[str], new: Sequence[str]) -> Tensors:
    """The same sums for another list of classes. One that `old` lacks has no images."""

    def rearranged(tensor: Tensor, axis: int) -> Tensor:
        rows = tensor.unbind(axis)
        return torch.stack([rows[old.index(name)] if name in old else torch.zeros_like(rows[0]) for name in new], axis)

    gram = rearranged(record["gram"], 0) if record["gram"].ndim > record["counts"].ndim else record["gram"]
    return {"gram": gram, "sums": rearranged(record["sums"], -1), "counts": rearranged(record["counts"], -1)}


def _other_form(stored: Tensors, wanted: Tensors) -> str | None:
    """Which settings would let sums be added to the `stored` ones, if they cannot be as they are."""
    if all(stored[name].shape[:-1] == wanted[name].shape[:-1] for name in ("gram", "counts")):
        return None
    by_class = stored["gram"].ndim > stored["counts"].ndim
    folds = len(stored["counts"]) if stored["counts"].ndim > 1 else 1
    return f"Set cv-folds={folds} and gram-by-class={str(by_class).lower()}."


class UploadingClient(Client):
    def upload(self) -> Update:
        if has_gram_by_class(self.setup):  # Class weights depend on all the sites' counts, so the server applies them.
            assert self.data.labels is not None
            record = stacked(measure(self.model, self.data, self.data.labels, len(self.setup.classes)))
            record |= {"sums": record["sums"].sum(0), "counts": record["counts"].sum(0)}
        else:
            count = fold_count(self.setup)
            folds = self.data.folds(count) if count > 1 else torch.zeros(len(self.data), dtype=torch.int64)
            record = stacked(measure(self.model, self.data, folds, count))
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
        if (record := self.state.get("statistics")) is None:
            return None
        whole = total(folds_in(record)).as_record() if record["counts"].ndim > 1 else record
        return whole | {"ridge": self.weights["ridge"]}

    def sums_by_fold(self) -> Tensors:
        return self.state["statistics"]

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        for key in state.keys() & {"statistics", "released"}:
            state[key] = _for_classes(state[key], self.settings.earlier_classes, self.setup.classes)
            if problem := _other_form(state[key], _shapes(self, "")):
                raise UserError(f"The run in --init-from has its sums in another form. {problem}")
        super().inherit(weights, state)

    def finish_stage(self, replies: Replies) -> Tensors:
        self._add(replies.totals["statistics"], replies.noise, sign=1)
        return self._solved()

    def withdraw(self, contributions: Sequence[tuple[Replies, Sequence[str]]]) -> list[int]:
        """A class goes with its last images, unless the user has listed it, or noise hides the counts."""
        classes = self.setup.classes
        for replies, its_classes in contributions:
            self._add(_for_classes(replies.totals["statistics"], its_classes, classes), replies.noise, sign=-1)
        kept = list(range(len(classes)))
        if not (self.settings.epsilon or self.settings.classes):
            kept = total(folds_in(self.state["statistics"])).counts.nonzero()[:, 0].tolist()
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
            return self.weights | as_weights(*head_from(folds_in(self.state["statistics"]), self.setup))
        statistics, ridge = from_release(self.state["released"], float(self.state["noise"]["deviation"]))
        self.state["statistics"] = statistics.as_record()
        return self.weights | as_weights(*head_from([statistics], self.setup, ridge))
