"""Refitting the sources' head on a target's own pseudo-labels. See docs/explanation/fedridge.md."""

import copy
import math
from collections.abc import Callable

import torch
from pydantic import Field
from torch import Tensor

from fedshift.common.method import Head, Start, Statistics, gaussian_head
from fedshift.strategies.closed_form.graph import NeighbourGraph
from fedshift.strategies.closed_form.network import RidgeOptions
from fedshift.strategies.closed_form.shift import separation, site_offset, with_equal_classes
from fedshift.strategies.closed_form.solver import as_head, solve

Fit = Callable[[Statistics], Head]

# These were chosen on the development targets.
_LEAST_SEPARATION = 0.05
_LEAST_AGREEMENT = 0.6
_SURE = 0.8  # An image keeps a label that it had with this probability at the start.


class Options(RidgeOptions):
    refits: int = Field(5, ge=1)
    alignment: float = Field(0.5, ge=0, le=1)
    neighbours: int = Field(10, ge=1)
    smoothing: float = Field(0.9, ge=0, lt=1)


def fit_like(head: Head, sources: Statistics, ridge: float, is_gaussian: bool) -> Fit:
    """How the sources' `head` was solved. A Gaussian one is softened, and keeps its shrinkage for each image."""
    if not is_gaussian:
        return lambda sums: as_head(solve(sums, ridge))
    head = Start(head, sources).softened().head
    scale = float(head.weight.norm() / gaussian_head(sources, ridge).weight.norm().clamp(min=1e-12))
    return lambda sums: gaussian_head(sums, ridge * float(sums.counts.sum() / sources.counts.sum())).scaled(scale)


def confident_weights(probabilities: Tensor, share: float, power: float = 0) -> Tensor:
    """Keep the most confident `share` of each predicted class. A class weighs as its size to this `power`.

    So a rare class is heard, but no class is made to claim a given number of images. All weights sum to 1.
    """
    confidence, labels = probabilities.max(1)
    weights = torch.zeros_like(confidence)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        kept = confidence[members].argsort(descending=True, stable=True)[: math.ceil(share * len(members))]
        weights[members[kept]] = len(members) ** power / len(kept)
    return weights / weights.sum()


def self_train(sources: Statistics, fit: Fit, ridge: float, features: Tensor, options: Options) -> Head:
    """Assume nothing of the target's mix of classes, and trust neighbours only as far as they agree."""
    sources = with_equal_classes(sources)
    head = fit(sources)
    offset = site_offset(sources, ridge, features.mean(0))
    if separation(sources) < _LEAST_SEPARATION:  # Classes that form no clusters cannot correct the rest of an offset.
        return _taking_off(offset, head)
    graph = NeighbourGraph(features, options.neighbours)
    shift = options.alignment * offset
    aligned = features - shift
    start = head(aligned).softmax(1)
    agreement = graph.agreement(head(aligned)[:, sources.counts > 0])
    if agreement < _LEAST_AGREEMENT:
        return _taking_off(shift, head)
    is_sure = start.amax(1, keepdim=True) > _SURE
    for refit in range(1, options.refits + 1):
        smoothed = graph.propagate(head(aligned).softmax(1), min(agreement, 1) * options.smoothing)
        probabilities = torch.where(is_sure, start, smoothed)
        # At equal weights, the few images that are mistaken for a missing class would count as much as a real one.
        weights = confident_weights(probabilities, refit / options.refits, power=0.5)
        both = copy.deepcopy(sources)
        both.add(aligned, probabilities.argmax(1), sources.counts.sum() * weights)  # as much as all the sources
        head = fit(both)
    return _taking_off(shift, head)


def _taking_off(shift: Tensor, head: Head) -> Head:
    """From a head for shifted features to one for the features as they are."""
    return Head(head.weight, head.bias - head.weight @ shift)
