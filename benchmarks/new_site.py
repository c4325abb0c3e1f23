"""How good a head a site that joins later gets from `fedshift adapt --labelled`, by its number of labelled images.

Usage: python benchmarks/new_site.py HAM10000_MANIFEST       It writes records/new-site.json and docs/new-site.png.

Each site in turn joins the other three's model. It labels lesions that are drawn at random from one half of its own,
and is scored on the other half.
"""

import json
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from sklearn.metrics import recall_score

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.client_app.site_head import labelled_features
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.heads.gaussian import Head
from fedshift.common.heads.site_head import FOLDS, Labelled, from_sums
from fedshift.common.training.statistics import total
from fedshift.report.figures import STYLE
from fedshift.strategies import find_method

ROOT = Path(__file__).resolve().parent.parent
RECORD, PICTURE = ROOT / "records/new-site.json", ROOT / "docs/new-site.png"
SIZES = (0, 10, 20, 50, 100, 200)
DRAWS = 3


def score(head: Head, images: Labelled) -> float:
    labels = images.labels
    return 100 * float(recall_score(labels, head(images.features).argmax(1), labels=labels.unique(), average="macro"))


def measure(manifest: str) -> dict[str, dict[str, list[float]]]:
    """By site and model, the mean balanced accuracy at each size."""
    config = resolve(Request([{"method": "fedridge", "scenario": "cross-silo", "data": manifest}]), find_method)
    runtime = SimulatedRuntime(config)
    domains = runtime.corpus.domains
    rows = {name: np.arange(len(domain.labels)) for name, domain in domains.items()}
    images = {name: labelled_features(runtime, runtime.fresh_model(), {name: rows[name]}) for name in domains}
    sums = {name: each.sums() for name, each in images.items()}
    found = {}
    for name, own in images.items():
        others = [total([sums[other][fold] for other in sums if other != name]) for fold in range(FOLDS)]
        shared, ridge = config.method().head_from(others, runtime.setup)
        _, lesions = np.unique(domains[name].group_of(rows[name]), return_inverse=True)
        scores: dict[str, list[list[float]]] = {model: [[] for _ in SIZES] for model in ("head", "alone")}
        for draw in range(DRAWS):
            rank = np.random.default_rng(draw).permutation(lesions.max() + 1)[lesions]
            test = own.subset(torch.from_numpy(rank > lesions.max() / 2))
            for place, size in enumerate(SIZES):
                chosen = np.argsort(rank, kind="stable")[: min(size, len(rank) - len(test.labels))]
                few = own.subset(torch.from_numpy(chosen))
                head = from_sums(few, total(others), ridge, balanced=True).own if size else shared
                scores["head"][place].append(score(head, test))
                if size:
                    scores["alone"][place].append(score(config.method().head_from(few.sums(), runtime.setup)[0], test))
        found[name] = {model: [round(fmean(each), 2) for each in sizes if each] for model, sizes in scores.items()}
    return found


def picture(found: dict[str, dict[str, list[float]]]) -> Figure:
    figure = Figure((10, 2.7), layout="constrained")
    panels = figure.subplots(1, len(found), sharey=True)
    for axes, (site, scores) in zip(panels, found.items(), strict=True):
        axes.plot(scores["head"], "o-", label="the federation's model, with a head")
        axes.plot(range(1, len(SIZES)), scores["alone"], "s--", color="grey", label="alone")
        axes.set(title=site, xlabel="Labelled images", xticks=range(len(SIZES)), xticklabels=SIZES, ylim=(0, 80))
    panels[0].set_ylabel("Balanced accuracy (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


if __name__ == "__main__":
    results = measure(str(Path(sys.argv[1]).absolute()))
    RECORD.write_text(json.dumps({"sizes": SIZES, "sites": results}, indent=1) + "\n", encoding="utf-8")
    with rc_context(STYLE):
        picture(results).savefig(PICTURE, dpi=120, metadata={"Software": None})
