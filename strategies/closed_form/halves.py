"""The two halves that the closed-form methods share. See docs/explanation/fedridge.md."""

from collections.abc import Sequence
from functools import partial

import torch

from fedshift.common.method import (
    Client,
    Replies,
    Server,
    Tensors,
    Update,
    UserError,
    folds_in,
    stacked,
    total,
)
from fedshift.strategies.closed_form.network import RidgeNet, RidgeOptions, fold_count, gram_axes, has_gram_by_class
from fedshift.strategies.closed_form.noisy_sums import for_release
from fedshift.strategies.closed_form.solver import as_weights, head_from
from fedshift.strategies.closed_form.sums import (
    accumulate,
    accumulated,
    carried_over,
    empty_record,
    for_classes,
    measure,
    miscounted,
    sent_statistics,
    summary_of,
)


def _shapes(server: "SummingServer", client: str) -> Tensors:
    axes = gram_axes(server.setup)
    return empty_record(server.model.head, axes, [] if has_gram_by_class(server.setup) else axes)


REVEALS = "the sum of the features' outer products, and each class's feature sum and count, by fold"
STATISTICS = {"statistics": sent_statistics(REVEALS, _shapes)}


def _other_form(stored: Tensors, wanted: Tensors) -> str | None:
    """Which settings would let sums be added to the `stored` ones, if they cannot be as they are."""
    if all(stored[name].shape[:-1] == wanted[name].shape[:-1] for name in ("gram", "counts")):
        return None
    by_class = stored["gram"].ndim > stored["counts"].ndim
    folds = len(stored["counts"]) if stored["counts"].ndim > 1 else 1
    return f"Set cv-folds={folds} and gram-by-class={str(by_class).lower()}."


class UploadingClient(Client):
    def upload(self) -> Update:
        sums_of = partial(measure, self.model.eval().features, self.model.head, self.data)
        if has_gram_by_class(self.setup):  # Class weights depend on all the sites' counts, so the server applies them.
            assert self.data.labels is not None
            record = stacked(sums_of(self.data.labels, len(self.setup.classes)))
            record |= {"sums": record["sums"].sum(0), "counts": record["counts"].sum(0)}
        else:
            count = fold_count(self.setup)
            folds = self.data.folds(count) if count > 1 else torch.zeros(len(self.data), dtype=torch.int64)
            record = stacked(sums_of(folds, count))
        if self.settings.epsilon:
            record = for_release(record)
        return Update(self.name, len(self.data), {"statistics": record})


class SummingServer(Server[RidgeOptions, RidgeNet]):
    """Adds the uploads to those that it has, and solves. Sums and head are checkpointed together."""

    closed_form = True

    def implausible(self, update: Update) -> str | None:
        return miscounted(update.records.get("statistics"), update.examples)

    def summary_of_features(self) -> Tensors | None:
        return summary_of(self.state, self.weights["ridge"])

    def sums_by_fold(self) -> Tensors:
        return self.state["statistics"]

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        sums = carried_over(state, self.settings.earlier_classes, self.setup.classes)
        for record in sums.values():
            if problem := _other_form(record, _shapes(self, "")):
                raise UserError(f"The run in --init-from has its sums in another form. {problem}")
        super().inherit(weights, state | sums)

    def finish_stage(self, replies: Replies) -> Tensors:
        accumulate(self.state, replies.totals["statistics"], replies.noise)
        return self._solved()

    def withdraw(self, contributions: Sequence[tuple[Replies, Sequence[str]]]) -> list[int]:
        """A class goes with its last images, unless the user has listed it, or noise hides the counts."""
        classes = self.setup.classes
        for replies, its_classes in contributions:
            record = for_classes(replies.totals["statistics"], its_classes, classes)
            accumulate(self.state, record, replies.noise, sign=-1)
        kept = list(range(len(classes)))
        if not (self.settings.epsilon or self.settings.classes):
            kept = total(folds_in(self.state["statistics"])).counts.nonzero()[:, 0].tolist()
            self.state["statistics"] = for_classes(self.state["statistics"], classes, [classes[k] for k in kept])
        if len(kept) < 2:
            raise UserError("Fewer than two classes would be left, so there would be no model.")
        self.weights = self._solved()
        return kept

    def _solved(self) -> Tensors:
        folds, ridge = accumulated(self.state)
        return self.weights | as_weights(*head_from(folds, self.setup, ridge))
