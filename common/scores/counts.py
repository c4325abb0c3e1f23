"""All that a site sends about its held-out images: counts of a fixed shape, which add up across sites.

docs/guides/study.md explains the figures that follow from them, and docs/explanation/trust.md what they reveal.
"""

from dataclasses import dataclass, fields

import numpy as np
from scipy import sparse

RESAMPLES = 200
CONFIDENCE_BINS = 15
UNIT = 2**24  # Sums of fractions are counted in these parts of one, so that they add up exactly.
_REACH = 4.5  # of the bins, in asinh of the log-odds: that is, log-odds up to ±45


def shapes(classes: int) -> dict[str, tuple[int, ...]]:
    """With more classes there are fewer bins. The error in each class's AUC then averages out."""
    fine = max(1024, 2**17 // classes)
    coarse = max(16, 256 // classes)
    return {
        "confusion": (classes, classes),
        "groups": (classes + 1,),
        "ranks": (classes, 2, fine),
        "confidence": (3, CONFIDENCE_BINS),
        "resampled_right": (RESAMPLES, classes),
        "resampled_ranks": (RESAMPLES, classes, 2, coarse),
    }


@dataclass
class Counts:
    confusion: np.ndarray  # true class by predicted class
    groups: np.ndarray  # those that have each class, and then all
    ranks: np.ndarray  # for each class: the other images and its own, by the bin of their log-odds for it
    confidence: np.ndarray  # by the bin of the top probability: images, right ones, and the sum of that probability
    # For each resample of the groups: the right images of each class, and the ranks in fewer bins.
    resampled_right: np.ndarray
    resampled_ranks: np.ndarray

    @property
    def images(self) -> int:
        return int(self.confusion.sum())

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def is_possible(self) -> bool:
        """Whether the parts agree on the numbers of images."""
        own = self.confusion.sum(1)
        if any((part < 0).any() for part in vars(self).values()) or not 0 < self.groups[-1] <= self.images:
            return False
        return (
            np.array_equal(self.ranks.sum(2), np.stack([self.images - own, own], axis=1))
            and np.array_equal(self.groups[:-1] > 0, own > 0)
            and self.confidence[0].sum() == self.images
            and bool((self.resampled_right <= self.resampled_ranks[:, :, 1].sum(2)).all())
        )


def add_to(totals: dict[str, Counts], name: str, counts: Counts) -> None:
    totals[name] = totals[name] + counts if name in totals else counts


def count(probabilities: np.ndarray, predicted: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Counts:
    """`units` names each image's group by a number, which also seeds the weights of that group in the resamples.

    So a group has the same weights wherever it is scored and whichever model scores it, and models compare in pairs.
    """
    images, classes = probabilities.shape
    shape = shapes(classes)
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
