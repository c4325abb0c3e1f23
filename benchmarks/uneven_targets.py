"""Does `fedridge-adapt` harm a target whose classes are missing or thinned? It writes records/uneven-targets.json.

Usage: python benchmarks/uneven_targets.py DATA [SET ...]      DATA holds the unpacked datasets.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from adaptation_runs import SETS, configured, figures, keep
from torch import Tensor

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.client_app.site_head import labelled_features
from fedshift.common.evaluation.fall_back import Knowledge, weigh
from fedshift.common.heads.site_head import Labelled
from fedshift.common.results.choice import Choice
from fedshift.common.training.statistics import total
from fedshift.strategies.closed_form.self_training import fit_like, self_train
from fedshift.strategies.closed_form.solver import head_from

DRAWS = 2
THINNED, LEAST_KEPT = 0.1, 10
# The data, further settings, and the size of each domain's sample.
ALL_SETS: dict[str, tuple[str, dict[str, Any], int | None]] = {
    **{name: (path, {"target": targets[0]}, None) for name, (path, targets) in SETS.items()},
    "Digits": ("digits-five", {"target": "usps", "image-size": 112}, 1500),
    "PACS, SigLIP": ("pacs", {"target": "photo", "backbone": "siglip"}, 400),
}


def features_by_domain(site: SimulatedRuntime, most: int | None) -> dict[str, Labelled]:
    """Of each domain's images, or of a random sample of `most`."""
    model = site.fresh_model()
    found = {}
    for name, domain in site.corpus.domains.items():
        rows = np.sort(np.random.default_rng(0).permutation(len(domain.labels))[:most])
        found[name] = labelled_features(site, model, {name: rows})
    return found


def forms(whole: Labelled) -> Iterator[tuple[str, Labelled]]:
    """Each draw divides the classes into two halves. Each half in turn is left out, and cut to a tenth."""
    yield "whole", whole
    generator = torch.Generator().manual_seed(0)
    for _ in range(DRAWS if whole.classes > 2 else 1):
        for half in torch.randperm(whole.classes, generator=generator).chunk(2):
            rest = ~torch.isin(whole.labels, half)
            yield "missing", whole.subset(rest)
            yield "thinned", whole.subset(rest | _a_tenth(whole.labels, half, generator))


def _a_tenth(labels: Tensor, classes: Tensor, generator: torch.Generator) -> Tensor:
    kept = torch.zeros_like(labels, dtype=torch.bool)
    for label in classes:
        members = (labels == label).nonzero()[:, 0]
        size = max(LEAST_KEPT, round(THINNED * len(members)))
        kept[members[torch.randperm(len(members), generator=generator)[:size]]] = True
    return kept


def outcomes(site: SimulatedRuntime, domains: dict[str, Labelled], name: str) -> Iterator[dict[str, Any]]:
    """The steps of a run, on features that are computed once."""
    by_source = [domain.sums() for other, domain in domains.items() if other != name]
    folds = [total(fold) for fold in zip(*by_source, strict=True)]
    start, ridge = head_from(folds, site.setup)
    sources = total(folds)
    fit = fit_like(start, sources, ridge, is_gaussian=True)
    for kind, target in forms(domains[name]):
        adapted = self_train(sources, fit, ridge, target.features, site.setup.options)
        logits = {"start": start(target.features), "adapted": adapted(target.features)}
        reason, _ = weigh(target.features, logits["start"], logits["adapted"], None, Knowledge())
        scores = {key: figures(each, target.labels.numpy())["balanced"] for key, each in logits.items()}
        yield {"kind": kind, "reason": reason, **scores, "delivered": scores[Choice.because(reason).delivered]}


def main(data: Path, names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names or ALL_SETS:
        path, settings, most = ALL_SETS[name]
        site = SimulatedRuntime(configured({"method": "fedridge-adapt", "data": str(data / path), **settings}))
        domains = features_by_domain(site, most)
        for target in domains:
            keep("uneven-targets", f"{name}/{target}", list(outcomes(site, domains, target)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
