"""A client's images, as a method sees them."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fedshift.common.errors import UserError
from fedshift.common.training.devices import to_device


@dataclass(frozen=True)
class Batch:
    """`x` is the model's input: normalised pixels, or the output of the backbone's frozen blocks."""

    x: Tensor
    index: Tensor  # each image's place in the client's data; on the CPU
    labels: Tensor | None
    epoch: int = 0  # counted from 0
    progress: float = 0.0  # the share of the training steps that came before this one

    @property
    def y(self) -> Tensor:
        if self.labels is None:
            raise UserError("The method asked for the target's labels. They are used for scoring only.")
        return self.labels


class Images:
    """Images with or without labels. `load(index, augmented)` returns the model's input for them.

    `ahead(index)` is told which images will be loaded next. If `balanced`, training draws every class equally often.
    `note(use, index)` is told the images of each epoch, of all training steps, and of all other passes.
    """

    def __init__(
        self,
        load: Callable[[Tensor, bool], Tensor],
        count: int,
        labels: Tensor | None,
        ahead: Callable[[Tensor], None] = lambda index: None,
        balanced: bool = False,
        shares: Tensor | None = None,
        note: Callable[[Hashable, Tensor], None] = lambda use, index: None,
        deal: Callable[[int], Tensor] | None = None,
    ) -> None:
        # Under differential privacy: each image's part of what is protected. The images of a group add up to one.
        self.shares = shares
        self._strata = labels if balanced else None  # Training draws each equally often. One below 0 is not drawn.
        self._load = load
        self._count = count
        self.labels = labels
        self._ahead = ahead
        self._note = note
        self._deal = deal or (lambda folds: torch.arange(count) % folds)

    def __len__(self) -> int:
        return self._count

    def subset(self, index: Tensor) -> "Images":
        labels = None if self.labels is None else self.labels[index]
        chosen = Images(
            lambda inner, augmented: self._load(index[inner], augmented),
            len(index),
            labels,
            lambda inner: self._ahead(index[inner]),
            False,
            None if self.shares is None else self.shares[index],
            lambda use, inner: self._note(use, index[inner]),
            lambda folds: self._deal(folds)[index],
        )
        return chosen if self._strata is None else chosen.drawn_evenly(self._strata[index])

    def drawn_evenly(self, classes: Tensor) -> "Images":
        """The same images, of which training draws each of these classes equally often, and none of class −1."""
        twin = copy.copy(self)
        twin._strata = classes
        return twin

    def folds(self, count: int) -> Tensor:
        """A fold from 0 to `count` − 1 for each image. A patient's images share one, whichever client has them."""
        return self._deal(count)

    def for_validation(self, index: Tensor) -> "Images":
        """A subset that only chooses among models trained on other images. A real site lets it be small."""
        chosen = self.subset(index)
        chosen._note = lambda use, index: None
        return chosen

    def sample(self, count: int) -> "Images":
        """At most `count` of the images, drawn at random."""
        return self.subset(torch.randperm(len(self))[:count])

    def shuffled(self, batch_size: int, epochs: int, steps_per_epoch: int = 0) -> Iterator[Batch]:
        """Augmented training batches. A last batch of one image is left out, as BatchNorm cannot train on it."""
        steps = len(self) // batch_size + (len(self) % batch_size > 1)
        steps = min(steps, steps_per_epoch or steps)
        for epoch in range(epochs):
            order = self._epoch()[: steps * batch_size]
            if steps:
                self._note(object(), order)
            batches = _batches(order, batch_size)
            for step, (index, following) in enumerate(_with_next(batches)):
                progress = (epoch * steps + step) / (epochs * steps)
                yield self._batch(index, following, True, epoch, progress)

    def in_order(self, batch_size: int = 64) -> Iterator[Batch]:
        """Every image once, not augmented."""
        for index, following in _with_next(_batches(torch.arange(len(self)), batch_size)):
            yield self._batch(index, following, False)

    @torch.no_grad()
    def outputs(self, model: nn.Module, function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Apply `model`, or a function that uses it, to every image in evaluation mode. No buffer changes."""
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            return torch.cat([(function or model)(batch.x) for batch in self.in_order()])
        finally:
            for module, mode in modes:
                module.training = mode

    def _epoch(self) -> Tensor:
        """If balanced, a rare class's images are repeated, and a common one's are drawn without repeats."""
        if (strata := self._strata) is None:
            return torch.randperm(len(self))
        classes = [(strata == label).nonzero()[:, 0] for label in strata.unique() if label >= 0]
        quota = math.ceil(len(self) / len(classes))
        drawn = [members[torch.randperm(len(members))][torch.arange(quota) % len(members)] for members in classes]
        return torch.cat(drawn)[torch.randperm(quota * len(classes))[: len(self)]]

    def _batch(
        self, index: Tensor, following: Tensor | None, augmented: bool, epoch: int = 0, progress: float = 0.0
    ) -> Batch:
        x = self._load(index, augmented)
        self._note("training" if augmented else "other", index)
        if following is not None:
            self._ahead(following)
        labels = None if self.labels is None else to_device(self.labels[index], x.device)
        return Batch(x, index, labels, epoch, progress)


def _batches(order: Tensor, size: int) -> Iterator[Tensor]:
    """One at a time, since a large site may use only its first few."""
    return (order[start : start + size] for start in range(0, len(order), size))


def _with_next(batches: Iterator[Tensor]) -> Iterator[tuple[Any, Tensor | None]]:
    return pairwise(chain(batches, [None]))
