"""Judging an adaptation without labels: what the target measures, and when that calls for a warning."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.evaluation.familiarity import UNFAMILIAR, Familiarity
from fedshift.common.protocol.records import Tensors
from fedshift.common.results.evidence import Evidence
from fedshift.common.text import some
from fedshift.common.training.neighbours import agreement, nearest

_NEIGHBOURS = 10
_MOST_POINTS = 5000  # among which neighbours are sought
_UNKNOWN = -1.0

# These were chosen on the development targets that docs/results.md names.
LEAST_AGREEMENT = 0.75
MOST_CHANGED = 0.15


def template(classes: int) -> Tensors:
    numbers = {name: torch.tensor(_UNKNOWN) for name in ("distance", "unfamiliar", "changed", "agreement")}
    return numbers | {name: torch.zeros(classes, dtype=torch.int64) for name in ("before", "after")}


def observe(features: Tensor, before: Tensor | None, after: Tensor, classes: int, summary: Tensors | None) -> Tensors:
    """From each image's features and predicted labels to counts and means, which describe no single image."""
    record = template(classes) | {"after": after.bincount(minlength=classes)}
    if before is not None:
        record["before"] = before.bincount(minlength=classes)
        record["changed"] = (before != after).sum().float()
    if summary:
        distances = Familiarity(summary).distances(features)
        record["distance"] = distances.median().float()
        record["unfamiliar"] = (distances >= UNFAMILIAR).float().mean()
    # Adaptation makes neighbours agree whether or not they are right, so only the labels before it tell anything.
    sample, neighbours = neighbours_among(features)
    votes = F.one_hot((after if before is None else before)[sample], classes)
    record["agreement"] = torch.tensor(agreement(votes.double(), neighbours))
    return record


def neighbours_among(features: Tensor) -> tuple[Tensor, Tensor]:
    """A sample of the images, and for each of them the places of its nearest neighbours in that sample."""
    sample = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:_MOST_POINTS]
    return sample, nearest(features[sample].cpu(), _NEIGHBOURS)[1]


def evidence_of(record: Tensors, classes: Sequence[str]) -> Evidence:
    images = int(record["after"].sum())
    has_summary = record["distance"] >= 0
    has_start = record["changed"] >= 0

    def shares(counts: Tensor) -> dict[str, float]:
        return dict(zip(classes, (100 * counts.double() / images).tolist(), strict=True))

    evidence = Evidence(
        images=images,
        distance=float(record["distance"]) if has_summary else None,
        unfamiliar=100 * float(record["unfamiliar"]) if has_summary else None,
        shares_before=shares(record["before"]) if has_start else None,
        shares_after=shares(record["after"]),
        changed=int(record["changed"]) if has_start else None,
        agreement=float(record["agreement"]),
    )
    if reasons := _doubts(evidence):
        evidence.warnings.append(
            f"Do not trust the target's labels without checking a sample of them: {'; '.join(reasons)}."
        )
    return evidence


def _doubts(evidence: Evidence) -> list[str]:
    reasons = []
    if evidence.agreement < LEAST_AGREEMENT:
        reasons.append("similar images often get different labels")
    if (evidence.changed or 0) > MOST_CHANGED * evidence.images:
        reasons.append(f"adaptation changed more than {MOST_CHANGED:.0%} of them")
    if len(found := [name for name, share in evidence.shares_after.items() if share]) == 1:
        reasons.append(f"every image is labelled {some(found)}")
    return reasons
