"""A site's own head: a blend of the federation's model and its own, weighed on its held-out patients.

See docs/guides/study.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedshift.common.heads.blend import blend
from fedshift.common.heads.gaussian import ABSENT, Discriminant, Head, gaussian_head
from fedshift.common.heads.tuning import tune
from fedshift.common.protocol.records import Tensors
from fedshift.common.training.statistics import Statistics, by_fold, total

FOLDS = 3
_BORROWED = 50  # A class mean of the federation counts as that many of the site's images.


@dataclass(frozen=True)
class SiteHead:
    own: Head
    lean: float  # the weight of the shared model's logits

    @classmethod
    def shared(cls, width: int, classes: int) -> "SiteHead":
        """One that leaves the shared model's logits as they are."""
        return cls(Head(torch.zeros(classes, width).double(), torch.zeros(classes).double()), lean=1)

    def as_record(self) -> Tensors:
        record = {"weight": self.own.weight, "bias": self.own.bias, "lean": torch.tensor(self.lean).double()}
        return {name: tensor.contiguous() for name, tensor in record.items()}

    @classmethod
    def from_record(cls, record: Tensors) -> "SiteHead":
        return cls(Head(record["weight"], record["bias"]), float(record["lean"]))


@dataclass(frozen=True)
class Labelled:
    """A site's images. A patient's are all in one of the `FOLDS`."""

    features: Tensor
    labels: Tensor
    folds: Tensor
    classes: int

    def subset(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.features[chosen], self.labels[chosen], self.folds[chosen], self.classes)

    def sums(self) -> list[Statistics]:
        return by_fold(self.features, self.labels, self.classes, self.folds, FOLDS)


def from_sums(images: Labelled, others: Statistics, ridge: float, balanced: bool) -> SiteHead:
    """`others` are the federation's sums without these images, and `ridge` is the λ of its head."""
    folds = images.sums()
    whole = total(folds)
    own_ridge = tune(folds, gaussian_head, balanced).ridge
    scores = images.features.new_zeros(3, len(images.labels), images.classes)
    for fold, held_out in enumerate(folds):
        members = images.folds == fold
        heads = _candidates(whole - held_out, others, own_ridge, ridge, balanced)
        scores[:, members] = torch.stack([head(images.features[members]) for head in heads])
    weights = blend(scores, images.labels, [0.25, 0.75, 0], balanced)
    head = _sum(_candidates(whole, others, own_ridge, ridge, balanced), weights)
    return SiteHead(Head(head.weight, torch.where(whole.counts + others.counts > 0, head.bias, ABSENT)), lean=0)


def from_logits(images: Labelled, logits: Tensor, balanced: bool, were_trained_on: bool) -> SiteHead:
    """For a site that has only the model. Its `logits` flatter it if it has trained on these images."""
    folds = images.sums()
    whole = total(folds)
    tuning = tune(folds, gaussian_head, balanced)
    if tuning.scale is None:  # The site has too few classes or patients for a model of its own.
        return SiteHead.shared(*whole.sums.shape)

    def alone(own: Statistics) -> Head:
        return _centred(gaussian_head(own, tuning.ridge), own, own.counts > 0, balanced)

    scores = torch.stack([logits.double(), torch.zeros_like(logits).double()])
    for fold, held_out in enumerate(folds):
        members = images.folds == fold
        scores[1, members] = alone(whole - held_out)(images.features[members])
    lean, weight = blend(scores, images.labels, [0.75, 0.25], balanced)
    if were_trained_on:  # Only the site's own model has been held out, so that always gets half of its own weight.
        lean = min(lean, 1) / 2
        weight = (weight + blend(scores[1:], images.labels, [1], balanced)[0]) / 2
    return SiteHead(alone(whole).scaled(weight), lean)


def _candidates(own: Statistics, others: Statistics, own_ridge: float, ridge: float, balanced: bool) -> list[Head]:
    """The federation's head, the same with the site's class means, and the site's alone."""
    pooled = own + others
    shared = Discriminant(pooled, ridge)
    offset = (own.sums - own.counts * pooled.class_means).sum(1, keepdim=True) / own.counts.sum().clamp(min=1)
    borrowed = pooled.class_means + offset
    share = own.counts / (own.counts + _BORROWED)
    means = share * own.class_means + (1 - share) * borrowed
    certainty = 1 / (share**2 / own.counts.clamp(min=1) + (1 - share**2) / pooled.counts)

    has = own.counts > 0  # Even alone it borrows the classes that it lacks, so that it can still find them.
    alone = Discriminant(own, own_ridge) if has.any() else shared
    heads = [
        shared.head(pooled.class_means, pooled.counts),
        shared.head(means, certainty),
        alone.head(torch.where(has, own.class_means, borrowed), torch.where(has, own.counts, pooled.counts)),
    ]
    return [_centred(head, own, pooled.counts > 0, balanced) for head in heads]


def _centred(head: Head, own: Statistics, is_known: Tensor, balanced: bool) -> Head:
    """The logits of the known classes add up to zero, and the others' are zero. Unless `balanced`, common ones gain."""
    bias = head.bias if balanced else head.bias + (own.counts + 1).log()
    weight = head.weight - head.weight[is_known].mean(0)
    return Head(weight * is_known[:, None], (bias - bias[is_known].mean()) * is_known)


def _sum(heads: Sequence[Head], weights: Sequence[float]) -> Head:
    parts = [head.scaled(weight) for head, weight in zip(heads, weights, strict=True)]
    return Head(torch.stack([part.weight for part in parts]).sum(0), torch.stack([part.bias for part in parts]).sum(0))
