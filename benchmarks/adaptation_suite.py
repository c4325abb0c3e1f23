"""Does `fedridge-adapt` do harm, and does its warning tell? It writes records/adaptation-suite.json.

Usage: python benchmarks/adaptation_suite.py DATA [SET ...]      DATA holds the unpacked datasets.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from adaptation_targets import Target, features_by_domain, targets
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.evaluation.unlabelled import evidence_of, observe
from fedshift.common.protocol.records import Tensors
from fedshift.strategies.closed_form.fedridge_adapt import Options, self_train, self_train_cautiously
from fedshift.strategies.closed_form.solver import solve

RECORD = Path(__file__).resolve().parent.parent / "records/adaptation-suite.json"
DRAWS = 2
# The data, further settings, and the size of each domain's sample.
SETS: dict[str, tuple[str, dict[str, Any], int | None]] = {
    "PACS": ("pacs", {"dataset": "pacs"}, None),
    "Office-Caltech10": ("office-caltech10", {"dataset": "office-caltech10"}, None),
    "Digits": ("digits-five", {"dataset": "digits-five", "domains": "mnist,mnist_m,usps", "image-size": 112}, 1500),
    "Ultrasound": ("breast-ultrasound/manifest.csv", {}, None),
    "PACS, SigLIP": ("pacs", {"dataset": "pacs", "backbone": "siglip"}, 400),
}


def scores_of(head: Tensors, target: Target) -> Tensor:
    return F.linear(target.features.float(), head["head.weight"], head["head.bias"])


def figures(scores: Tensor, labels: Tensor) -> dict[str, float]:
    predicted, present = scores.argmax(1), labels.unique()
    found = {
        "accuracy": 100 * accuracy_score(labels, predicted),
        "balanced": 100 * recall_score(labels, predicted, labels=present, average="macro"),
    }
    if scores.shape[1] == len(present) == 2:
        found["auc"] = roc_auc_score(labels, scores[:, 1] - scores[:, 0])
    return {name: round(value, 4) for name, value in found.items()}


def outcome(target: Target) -> dict[str, Any]:
    start = solve(target.sources, "auto")
    before, summary = scores_of(start, target), target.sources.as_record()
    classes = [str(label) for label in range(before.shape[1])]
    row = {"domain": target.domain, "kind": target.kind, "start": figures(before, target.labels)}
    for name, train in {"cautious": self_train_cautiously, "incautious": self_train}.items():
        after = scores_of(train(target.sources, start, target.features, Options()), target)
        observed = observe(target.features, before.argmax(1), after.argmax(1), len(classes), summary)
        evidence = evidence_of(observed, classes)
        row[name] = figures(after, target.labels) | {"warned": bool(evidence.warnings)}
    return row | {"unfamiliar": round(evidence.unfamiliar or 0, 1)}


def main(data: Path, names: list[str]) -> None:
    torch.set_num_threads(1)
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name in names or SETS:
        path, settings, most = SETS[name]
        domains = features_by_domain(settings | {"data": str(data / path)}, most)
        record[name] = [outcome(target) for target in targets(domains, DRAWS)]
        RECORD.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
