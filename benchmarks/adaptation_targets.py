"""The targets of benchmarks/adaptation_suite.py: each domain whole, with classes missing, and with classes thinned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.training.statistics import Statistics
from fedshift.strategies import find_method

FEATURES = {"method": "fedridge", "scenario": "cross-silo", "backbone": "dinov2-small", "expansion": 0}
THINNED, LEAST_KEPT = 0.1, 10


@dataclass
class Target:
    domain: str
    kind: str
    sources: Statistics
    features: Tensor
    labels: Tensor


def features_by_domain(settings: dict[str, Any], most: int | None = None) -> dict[str, tuple[Tensor, Tensor]]:
    """The features and labels of each domain's images, or of a random sample of `most`."""
    site = SimulatedRuntime(resolve(Request([FEATURES | settings]), find_method))
    model: Any = site.fresh_model()
    found = {}
    for name, domain in site.corpus.domains.items():
        rows = np.sort(np.random.default_rng(0).permutation(len(domain.labels))[:most])
        features = site.images({name: rows}, labelled=False).outputs(model, model.features)
        found[name] = features, torch.from_numpy(domain.labels[rows]).long()
    return found


def targets(domains: dict[str, tuple[Tensor, Tensor]], draws: int) -> Iterator[Target]:
    """Each draw divides the classes into two halves. Each half in turn is left out, and cut to a tenth."""
    classes = int(torch.cat([labels for _, labels in domains.values()]).max()) + 1
    for name, (features, labels) in domains.items():
        sources = Statistics.empty(features.shape[1], classes)
        for other in domains.keys() - {name}:
            sources.add(*domains[other])
        yield Target(name, "whole", sources, features, labels)
        generator = torch.Generator().manual_seed(0)
        for _ in range(draws if classes > 2 else 1):
            for half in torch.randperm(classes, generator=generator).chunk(2):
                rest = ~torch.isin(labels, half)
                yield Target(name, "missing", sources, features[rest], labels[rest])
                kept = rest | _a_tenth(labels, half, generator)
                yield Target(name, "thinned", sources, features[kept], labels[kept])


def _a_tenth(labels: Tensor, classes: Tensor, generator: torch.Generator) -> Tensor:
    kept = torch.zeros_like(labels, dtype=torch.bool)
    for label in classes:
        members = (labels == label).nonzero()[:, 0]
        size = max(LEAST_KEPT, round(THINNED * len(members)))
        kept[members[torch.randperm(len(members), generator=generator)[:size]]] = True
    return kept
