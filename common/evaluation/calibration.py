"""From logits to probabilities and labels, and fitting that step from counts on held-out images."""

import math

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from fedshift.common.evaluation.counts import UNIT, odds_at
from fedshift.common.evaluation.metrics import AnyCounts
from fedshift.common.evaluation.operating_point import misses_allowed

SCALES = np.logspace(-2, 2, 161)  # the inverse temperatures that are tried


class Calibration(BaseModel, frozen=True, allow_inf_nan=False):
    """The default changes nothing. `shift` is for two classes only."""

    scale: float = Field(1.0, gt=0)
    shift: float = 0.0  # added to the second class's logit
    threshold: float | None = None  # From this probability on, an image gets the `positive` class.
    positive: int = Field(1, ge=0)

    def probabilities(self, logits: Tensor) -> Tensor:
        is_second = torch.arange(logits.shape[1], device=logits.device) == 1
        return (self.scale * logits + self.shift * is_second.to(logits.dtype)).softmax(1)

    def decide(self, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities in double precision, in which confident ones stay apart, and labels."""
        probabilities = self.probabilities(logits.cpu().double()).numpy()
        return probabilities, self.labels(probabilities)

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Below a threshold, the label is the most probable of the other classes."""
        if self.threshold is None:
            return probabilities.argmax(1)
        others = np.where(np.arange(probabilities.shape[1]) == self.positive, -1, probabilities).argmax(1)
        return np.where(probabilities[:, self.positive] >= self.threshold, self.positive, others)


def losses_by_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed cross-entropy at each of the SCALES, in whole parts of UNIT."""
    each = [torch.nn.functional.cross_entropy(scale * logits.double(), labels, reduction="none") for scale in SCALES]
    return (torch.stack(each).clamp(max=1000) * UNIT).round().long().sum(1)


def fit_temperature(losses: np.ndarray) -> Calibration:
    """Guo et al., "On Calibration of Modern Neural Networks", ICML 2017."""
    return Calibration(scale=float(SCALES[losses.argmin()]))


def fit_two_classes(counts: AnyCounts, positive: int, sensitivity: float | None) -> Calibration:
    """Platt's scaling of the binned log-odds. Unless a `sensitivity` is wanted, every image keeps its label.

    The threshold may miss as large a share of the images as the promise allows of the patients, or else none.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, log_expit

    others, own = counts.ranks[positive] * (counts.images / counts.ranks[positive].sum())  # in images
    used = np.flatnonzero(others + own)
    odds = odds_at(used + 0.5, 2, len(own))
    images = (others + own)[used]
    # Platt's soft targets keep the fit finite when the classes are separable.
    hits = own[used] * (own.sum() + 1) / (own.sum() + 2) + others[used] / (others.sum() + 2)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        z = line[0] * odds + line[1]
        slope = images * expit(z) - hits
        return -(hits @ log_expit(z) + (images - hits) @ log_expit(-z)), np.array([slope @ odds, slope.sum()])

    scale, shift = minimize(loss, [1, 0], jac=True, bounds=[(SCALES[0], SCALES[-1]), (None, None)]).x
    boundary = 0.0
    if sensitivity:
        found_from = own[::-1].cumsum()[::-1]  # the positive images in each bin and above it
        patients = int(counts.groups[positive])
        share = 1 - (misses_allowed(patients, sensitivity) or 0) / patients
        last_bin = np.flatnonzero(found_from.round(6) >= math.ceil(round(share * own.sum(), 6)))[-1]
        boundary = float(odds_at(last_bin, 2, len(own))) if last_bin else -math.inf
    threshold = float(expit(scale * boundary + shift))
    return Calibration(scale=scale, shift=shift if positive else -shift, threshold=threshold, positive=positive)
