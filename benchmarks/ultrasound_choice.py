"""Choosing the closed-form method's settings for the ultrasound set, without looking at a test image.

For each of five folds, every candidate is scored on validation groups that are cut from that fold's training images.
Only the best is then scored on the fold. Usage: python benchmarks/ultrasound_choice.py MANIFEST
"""

import itertools
import sys
from functools import reduce
from operator import add
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.counts import Counts, count
from fedshift.common.evaluation.metrics import estimates
from fedshift.datasets.partition.splitter import Splitter
from fedshift.strategies import find_method
from fedshift.strategies.closed_form.network import LOGIT_SCALE
from fedshift.strategies.closed_form.solver import Statistics, solve

FOLDS, INNER_CUTS = 5, 4
FIXED = {"method": "fedridge", "scenario": "cross-silo", "backbone": "dinov2-small", "folds": FOLDS}
GRID: dict[str, list[Any]] = {"fit": ["stretch", "pad"], "patches": [False, True], "expansion": [2048, 0]}


class Candidate:
    def __init__(self, manifest: str, choices: dict[str, Any]) -> None:
        site = SimulatedRuntime(resolve(Request([FIXED | choices | {"data": manifest}]), find_method))
        self.choices, self.settings, self.domains = choices, site.config.settings, site.corpus.domains
        model: Any = site.fresh_model()
        images = {name: site.images({name: np.arange(len(d.labels))}, False) for name, d in self.domains.items()}
        self.features = {name: each.outputs(model, model.features) for name, each in images.items()}

    def counts(self, **changes: Any) -> list[Counts]:
        """Each site's, for the federated model under these further settings."""
        settings = self.settings.model_copy(update=changes)
        splits = {name: Splitter(settings).split(name, domain) for name, domain in self.domains.items()}
        statistics = Statistics.empty(next(iter(self.features.values())).shape[1], 2)
        for name, split in splits.items():
            statistics.add(self.features[name][split.train], torch.from_numpy(self.domains[name].labels[split.train]))
        head, found = solve(statistics, "auto"), []
        for name, (_, rows, _) in splits.items():
            logits = LOGIT_SCALE * F.linear(self.features[name][rows].float(), head["head.weight"], head["head.bias"])
            found.append(
                count(*Calibration().decide(logits), self.domains[name].labels[rows], self.domains[name].units(rows))
            )
        return found

    def validation_auc(self, fold: int) -> float:
        return fmean(aucs([self.counts(fold=fold, validation=0.25, seed=seed) for seed in range(INNER_CUTS)]))


def aucs(parts: list[list[Counts]]) -> list[float]:
    """Each site's, over all the parts together."""
    return [estimates(reduce(add, of_site))["auc"].value for of_site in zip(*parts, strict=True)]


def main(manifest: str) -> None:
    grid = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    candidates, tested = [Candidate(manifest, choices) for choices in grid], []
    for fold in range(1, FOLDS + 1):
        scores = [candidate.validation_auc(fold) for candidate in candidates]
        best = candidates[int(np.argmax(scores))]
        print(f"fold {fold}: {best.choices} has {max(scores):.3f} on validation; the defaults have {scores[0]:.3f}")
        tested.append(best.counts(fold=fold))
    by_site = dict(zip(best.domains, aucs(tested), strict=True))
    print("test AUC:", *(f"{name} {auc:.3f}" for name, auc in by_site.items()), f"mean {fmean(by_site.values()):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
