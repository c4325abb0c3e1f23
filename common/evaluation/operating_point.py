"""A threshold that keeps a promise of sensitivity, and what its labels are worth. See docs/guides/decisions.md."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from fedshift.common.results.scores import Interval, Scores

CONFIDENCE = 0.95


def misses_allowed(patients: int, sensitivity: float, confidence: float = CONFIDENCE) -> int | None:
    """How many of that many positive patients may lie below the threshold. None if even none promises too little.

    This is Wilks's distribution-free tolerance bound: the threshold at the (m + 1)th lowest score misses more than
    1 − sensitivity of all patients only if at most m of these patients are among those.
    """
    risks = bdtr(np.arange(patients), patients, 1 - sensitivity)
    allowed = np.flatnonzero(risks <= 1 - confidence)
    return int(allowed[-1]) if len(allowed) else None


def threshold_for(scores: np.ndarray, sensitivity: float, confidence: float = CONFIDENCE) -> float | None:
    """`scores` has one probability for each positive patient."""
    misses = misses_allowed(len(scores), sensitivity, confidence)
    return None if misses is None else float(np.sort(scores)[misses])


def too_few(patients: int, name: str, sensitivity: float, confidence: float = CONFIDENCE) -> str:
    if sensitivity == 1:
        return "No number of patients can promise a sensitivity of 100%."
    needed = math.ceil(math.log(1 - confidence) / math.log(sensitivity))
    return (
        f"To promise a sensitivity of {100 * sensitivity:g}% with {100 * confidence:g}% confidence takes "
        f"{needed} patients with {name}, and there are {patients}."
    )


class Rate(NamedTuple):
    value: float | None
    interval: Interval | None


def predictive_values(scores: Scores, name: str, prevalence: float) -> tuple[Rate, Rate]:
    """The positive and the negative one, in percent, where that share of the cases has the class.

    An interval joins the like ends of those for sensitivity and specificity, so it is a little wide.
    """
    sensitivity = scores.sensitivity[name]
    specificity = scores.specificity[name]
    if sensitivity is None or specificity is None:
        return Rate(None, None), Rate(None, None)
    found = scores.class_interval("sensitivity", name)
    cleared = scores.class_interval("specificity", name)
    return (
        _rate(Rate(sensitivity, found), Rate(specificity, cleared), prevalence),
        _rate(Rate(specificity, cleared), Rate(sensitivity, found), 1 - prevalence),
    )


def _rate(own: Rate, other: Rate, share: float) -> Rate:
    """Bayes's rule for the label of a side that has this `share`, from how often each side gets its own label."""

    def right(own_rate: float, other_rate: float) -> float | None:
        labelled = share * own_rate + (1 - share) * (100 - other_rate)
        return 100 * share * own_rate / labelled if labelled else None

    assert own.value is not None
    assert other.value is not None
    if not (own.interval and other.interval):
        return Rate(right(own.value, other.value), None)
    low, high = map(right, own.interval, other.interval)
    return Rate(right(own.value, other.value), (low or 0.0, high or 0.0))
