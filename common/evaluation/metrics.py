"""Every figure, from counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from scipy.special import stdtrit

from fedshift.common.evaluation.coarse import CoarseCounts
from fedshift.common.evaluation.counts import UNIT, Counts, moves_of
from fedshift.common.results.comparison import GAPS, Gap, Gaps
from fedshift.common.results.scores import Evaluation, Interval, Scores

AnyCounts = Counts | CoarseCounts
_SCALES = {"accuracy": 100, "balanced_accuracy": 100, "auc": 1}


@dataclass(frozen=True)
class Estimate:
    """A figure between 0 and 1, and how it moves in each resample."""

    value: float
    moves: np.ndarray
    groups: int
    least_size: float  # the number of independent trials to assume if no resample moves it


def evaluation_of(classes: Sequence[str], per_domain: Mapping[str, Counts]) -> Evaluation:
    return Evaluation(
        overall=scores_of(reduce(add, per_domain.values()), classes),
        per_domain={name: scores_of(counts, classes) for name, counts in per_domain.items()},
    )


def scores_of(counts: AnyCounts, classes: Sequence[str]) -> Scores:
    """A real site's `confusion` lacks small cells. Its diagonal, `images_by_class` and `labels_by_class` are whole."""
    confusion = counts.confusion
    found = estimates(counts)
    own = counts.images_by_class
    right = confusion.diagonal()
    others = counts.images - own
    unplaced = own - confusion.sum(1)
    false_alarms = counts.labels_by_class - right

    def by_class(part: np.ndarray, whole: np.ndarray) -> dict[str, float | None]:
        return {name: 100 * int(p) / int(w) if w else None for name, p, w in zip(classes, part, whole, strict=True)}

    intervals = {name: _interval(found[name], scale) if name in found else None for name, scale in _SCALES.items()}
    by_rate = {
        rate: {name: each and _rounded(_interval(each, 100)) for name, each in zip(classes, estimated, strict=True)}
        for rate, estimated in _rates(counts).items()
    }
    return Scores(
        images=counts.images,
        groups=int(counts.groups[-1]),
        accuracy=100 * int(right.sum()) / counts.images,
        balanced_accuracy=100 * found["balanced_accuracy"].value,
        auc=found["auc"].value if "auc" in found else None,
        calibration_error=100 * int(counts.calibration_gap[0]) / UNIT / counts.images,
        sensitivity=by_class(right, own),
        specificity=by_class(others - false_alarms, others),
        confusion=confusion.tolist(),
        unplaced=unplaced.tolist() if unplaced.any() else [],
        intervals={**intervals, **by_rate},
    )


def estimates(counts: AnyCounts) -> dict[str, Estimate]:
    """Classes without images are left out of the means. With only one class there is no AUC."""
    own = counts.images_by_class
    right = counts.confusion.diagonal()
    groups = int(counts.groups[-1])
    present = own > 0
    resampled_own = counts.resampled_images
    per_class = present.sum() ** 2 / (1 / counts.groups[:-1][present]).sum()

    accuracy = right.sum() / own.sum()
    moves = moves_of(counts.resampled_right.sum(1), resampled_own.sum(1), accuracy)
    found = {"accuracy": Estimate(float(accuracy), moves, groups, groups)}

    recalls = right[present] / own[present]
    moves = moves_of(counts.resampled_right[:, present], resampled_own[:, present], recalls).mean(1)
    found["balanced_accuracy"] = Estimate(float(recalls.mean()), moves, groups, per_class)

    if auc := counts.auc():
        found["auc"] = Estimate(auc.value, auc.moves, groups, per_class)
    return found


def _rates(counts: AnyCounts) -> dict[str, list[Estimate | None]]:
    """With more than two classes, the resamples do not tell a specificity. Each group then counts as one trial."""
    own = counts.images_by_class
    right = counts.confusion.diagonal()
    groups = counts.groups[:-1].tolist()
    shares = right / own.clip(min=1)
    moves = moves_of(counts.resampled_right, counts.resampled_images, shares)
    found = [Estimate(float(shares[k]), moves[:, k], groups[k], groups[k]) if own[k] else None for k in range(len(own))]
    if len(own) == 2:
        return {"sensitivity": found, "specificity": found[::-1]}
    others = counts.images - own
    cleared = 1 - (counts.labels_by_class - right) / others.clip(min=1)
    trials = np.minimum(sum(groups) - counts.groups[:-1], counts.groups[-1]).tolist()
    still = np.zeros(len(moves))
    rest = [Estimate(float(cleared[k]), still, trials[k], trials[k]) if others[k] else None for k in range(len(own))]
    return {"sensitivity": found, "specificity": rest}


def _rounded(interval: Interval | None) -> Interval | None:
    """There may be thousands of classes, and their digits would fill the file."""
    return interval and (round(interval[0], 2), round(interval[1], 2))


def _margin(moves: np.ndarray, groups: int) -> float:
    """Student's t times the resamples' spread, which falls short by a factor that depends on the number of groups."""
    return float(stdtrit(groups - 1, 0.975) * moves.std(ddof=1) * math.sqrt(groups / (groups - 1)))


def _interval(estimate: Estimate, scale: float) -> Interval | None:
    """Wilson's interval, for as many independent trials as would give the resamples' spread."""
    if estimate.groups < 2:
        return None
    value = estimate.value
    margin = _margin(estimate.moves, estimate.groups)
    if margin > 1e-12 and 0 < value < 1:
        width = margin**2 / (value * (1 - value))  # t² / trials
    else:
        width = stdtrit(estimate.groups - 1, 0.975) ** 2 / estimate.least_size
    centre = (value + width / 2) / (1 + width)
    half = math.sqrt(width * (value * (1 - value) + width / 4)) / (1 + width)
    return scale * max(0.0, min(value, centre - half)), scale * min(1.0, max(value, centre + half))


def differences(first: AnyCounts, second: AnyCounts) -> Gaps:
    """The first model's figures minus the second's on the same images, each with its 95% interval."""
    ours = estimates(first)
    theirs = estimates(second)
    found: Gaps = dict.fromkeys(_SCALES)
    for name in ours.keys() & theirs.keys():
        gap = ours[name].value - theirs[name].value
        groups = ours[name].groups
        scale = _SCALES[name]
        margin = _margin(ours[name].moves - theirs[name].moves, groups) if groups > 1 else None
        interval = None if margin is None else (scale * (gap - margin), scale * (gap + margin))
        found[name] = Gap(difference=scale * gap, interval=interval)
    return found


def gaps_between(by_model: Mapping[str, AnyCounts]) -> dict[str, Gaps]:
    pairs = [(ours, theirs) for ours, theirs in GAPS if theirs in by_model]
    return {f"{ours} - {theirs}": differences(by_model[ours], by_model[theirs]) for ours, theirs in pairs}
