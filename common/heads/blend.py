"""Weighing several models by their scores on a site's held-out patients."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.heads.tuning import SCALES

_PARTS = 4  # Each model's share is a multiple of a quarter.
_STANDARD_ERRORS = 2  # by which another blend must beat the usual one
_SHARPNESS = 2  # It brings the probability of the true class near to a count of right labels.


def blend(scores: Tensor, labels: Tensor, usual: Sequence[float], balanced: bool) -> list[float]:
    """The weight of each model. `scores` are its logits, as (models, images, classes), and `usual` its usual share.

    A few rare patients could decide either way, so the usual shares stay unless others are clearly more accurate.
    The weights' common scale makes the probabilities suit the classes as they occur.
    """
    units = 1 / scores.std(2).mean(1).clamp(min=1e-9)  # Models' logits differ in scale.
    natural = torch.full((len(labels),), 1 / len(labels), dtype=torch.float64)
    counted = 1 / (labels.bincount()[labels] * len(labels.unique())).double() if balanced else natural

    def logits(shares: Sequence[float]) -> Tensor:
        return torch.tensordot(units * units.new_tensor(shares), scores, 1)

    sharp = _SHARPNESS * _best_scale(logits(usual), labels, counted)

    def hits(shares: Sequence[float]) -> Tensor:
        return (sharp * logits(shares)).softmax(1)[torch.arange(len(labels)), labels]

    def sure_gain(shares: Sequence[float]) -> float:
        gains = counted * (hits(shares) - hits(usual))
        return float(gains.sum() - _STANDARD_ERRORS * gains.norm())

    parts = [each for each in product(range(_PARTS + 1), repeat=len(scores)) if sum(each) == _PARTS]
    chosen = max([usual, *([part / _PARTS for part in each] for each in parts)], key=sure_gain)
    return (_best_scale(logits(chosen), labels, natural) * units * units.new_tensor(chosen)).tolist()


def _best_scale(logits: Tensor, labels: Tensor, counted: Tensor) -> float:
    """The labels are softened by one image's worth, which keeps the scale finite when all are right."""
    softening = 1 / (len(labels) + 1)
    losses = [
        counted @ F.cross_entropy(scale * logits, labels, reduction="none", label_smoothing=softening)
        for scale in SCALES
    ]
    return float(SCALES[int(torch.stack(losses).argmin())])
