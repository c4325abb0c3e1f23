"""Counts of a model's labels and probabilities on held-out images. They have a fixed shape, and add up across clients.

docs/guides/study.md explains the figures that follow from them. They show single images, so a real site keeps them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse

RESAMPLES = 200
CONFIDENCE_BINS = 15
UNIT = 2**24  # Sums of fractions are counted in these parts of one, so that they add up exactly.
_REACH = 4.5  # of the bins, in asinh of the log-odds: that is, log-odds up to ±45


class Auc(NamedTuple):
    value: float
    moves: np.ndarray  # in each resample


class Additive:
    """Arrays of whole numbers."""

    images_by_class: np.ndarray

    @property
    def images(self) -> int:
        return int(self.images_by_class.sum())

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: part + vars(other)[name] for name, part in vars(self).items()})


Summed = TypeVar("Summed", bound=Additive)


@dataclass
class Counts(Additive):
    confusion: np.ndarray  # true class by predicted class
    groups: np.ndarray  # those that have each class, and then all
    ranks: np.ndarray  # for each class: the other images and its own, by the bin of their log-odds for it
    confidence: np.ndarray  # by the bin of the top probability: images, right ones, and the sum of that probability
    # For each resample of the groups: the right images of each class, and the ranks in fewer bins.
    resampled_right: np.ndarray
    resampled_ranks: np.ndarray

    @staticmethod
    def shapes(classes: int) -> dict[str, tuple[int, ...]]:
        """With more classes there are fewer bins. The error in each class's AUC then averages out."""
        return {
            "confusion": (classes, classes),
            "groups": (classes + 1,),
            "ranks": (classes, 2, max(1024, 2**17 // classes)),
            "confidence": (3, CONFIDENCE_BINS),
            "resampled_right": (RESAMPLES, classes),
            "resampled_ranks": (RESAMPLES, classes, 2, max(16, 256 // classes)),
        }

    @property
    def images_by_class(self) -> np.ndarray:  # type: ignore[override]
        return self.confusion.sum(1)

    @property
    def labels_by_class(self) -> np.ndarray:
        return self.confusion.sum(0)

    @property
    def resampled_images(self) -> np.ndarray:
        return self.resampled_ranks[:, :, 1].sum(2)

    @property
    def calibration_gap(self) -> np.ndarray:
        """The calibration error times the images, in UNIT."""
        _, hits, confidence = self.confidence
        return np.abs(hits * UNIT - confidence).sum(keepdims=True)

    def auc(self) -> Auc | None:
        present = self.images_by_class > 0
        if (value := ranked_auc(self.ranks[present])) is None:
            return None
        wins, pairs = _pairs_in_order(self.resampled_ranks[:, present])
        # The resamples have fewer bins, so their moves are taken from their own centre.
        centre = wins.sum(0) / pairs.sum(0).clip(min=1)
        return Auc(value, moves_of(wins, pairs, centre).mean(1))

    def is_possible(self) -> bool:
        """Whether the parts agree on the numbers of images."""
        own = self.images_by_class
        if any((part < 0).any() for part in vars(self).values()) or not 0 < self.groups[-1] <= self.images:
            return False
        return (
            np.array_equal(self.ranks.sum(2), np.stack([self.images - own, own], axis=1))
            and np.array_equal(self.groups[:-1] > 0, own > 0)
            and self.confidence[0].sum() == self.images
            and bool((self.resampled_right <= self.resampled_images).all())
        )


def ranked_auc(ranks: np.ndarray) -> float | None:
    """The mean over the classes that have these ranks. With only one class there is none."""
    if len(ranks) < 2:
        return None
    wins, pairs = _pairs_in_order(ranks)
    return float((wins / pairs).mean())


def _pairs_in_order(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the pairs of a class's own image and another: those where its own ranks higher, with ties as half; and all."""
    others = ranks[..., 0, :].astype(np.float64)
    own = ranks[..., 1, :]
    return (own * (others.cumsum(-1) - others / 2)).sum(-1), own.sum(-1) * others.sum(-1)


def moves_of(part: np.ndarray, whole: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """How far a share lies from its `centre` in each resample. It stays put in one that has nothing of its whole."""
    return np.where(whole > 0, part / whole.clip(min=1) - centre, 0)


def add_to(totals: dict[str, Summed], name: str, counts: Summed) -> None:
    totals[name] = totals[name] + counts if name in totals else counts


def count(probabilities: np.ndarray, predicted: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Counts:
    """`units` names each image's group by a number, which also seeds the weights of that group in the resamples.

    So a group has the same weights wherever it is scored and whichever model scores it, and models compare in pairs.
    """
    images, classes = probabilities.shape
    shape = Counts.shapes(classes)
    names, member = np.unique(units, return_inverse=True)
    weights = np.stack([np.random.default_rng(name).poisson(1, RESAMPLES) for name in names.tolist()])[member]
    odds = log_odds(probabilities)
    side = 2 * np.arange(classes) + (labels[:, None] == np.arange(classes))

    def cells(bins: int) -> np.ndarray:
        return (side * bins + bin_of(odds, classes, bins)).ravel()

    fine = shape["ranks"][-1]
    coarse = shape["resampled_ranks"][-1]
    ranked = _tally(cells(coarse), np.repeat(np.arange(images), classes), classes * 2 * coarse, weights)
    right = np.flatnonzero(predicted == labels)
    pairs = np.unique(np.stack([labels, member]), axis=1)
    top = probabilities.max(1)
    top_bin = (np.ceil(top * CONFIDENCE_BINS).astype(int) - 1).clip(0, CONFIDENCE_BINS - 1)
    by_confidence = np.ones(images), probabilities.argmax(1) == labels, np.round(top * UNIT)
    return Counts(
        confusion=np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes),
        groups=np.append(np.bincount(pairs[0], minlength=classes), len(names)),
        ranks=np.bincount(cells(fine), minlength=classes * 2 * fine).reshape(shape["ranks"]),
        confidence=np.stack([np.bincount(top_bin, each, CONFIDENCE_BINS) for each in by_confidence]).astype(np.int64),
        resampled_right=_tally(labels[right], right, classes, weights),
        resampled_ranks=ranked.reshape(shape["resampled_ranks"]),
    )


def _tally(cells: np.ndarray, images: np.ndarray, size: int, weights: np.ndarray) -> np.ndarray:
    """For each resample, the summed weights of the images in each cell."""
    members = sparse.csr_array((np.ones(len(cells), dtype=np.int64), (cells, images)), shape=(size, len(weights)))
    return (members @ weights).T


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities) - np.log1p(-probabilities)


def bin_of(odds: np.ndarray, classes: int, bins: int) -> np.ndarray:
    """Bins are narrowest around the log-odds of a guess, where the images of a weak model crowd."""
    place = np.arcsinh(odds + np.log(classes - 1)).clip(-_REACH, _REACH) / (2 * _REACH) + 0.5
    return (place * bins).astype(np.int64).clip(max=bins - 1)


def odds_at(places: np.ndarray, classes: int, bins: int) -> np.ndarray:
    """The inverse of `bin_of`: a whole number gives that bin's lower edge."""
    return np.sinh((places / bins - 0.5) * 2 * _REACH) - np.log(classes - 1)
