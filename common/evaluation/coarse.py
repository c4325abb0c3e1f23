"""What a real site sends of its counts: so few numbers that none of them shows whether a known image is there.

docs/explanation/trust.md says what they reveal. Like the fine counts, they have a fixed shape and add up.
"""

from dataclasses import dataclass

import numpy as np

from fedshift.common.evaluation.counts import RESAMPLES, UNIT, Additive, Auc, Counts, ranked_auc

BINS = 64  # A site joins them, and spreads each joined bin's images evenly again. So the ranks count 1/BINS images.
PATIENTS_PER_BIN = 8  # on average, over the bins that are not empty


@dataclass
class CoarseCounts(Additive):
    confusion: np.ndarray  # without the wrong labels that too few patients got
    images_by_class: np.ndarray
    labels_by_class: np.ndarray  # how often the model gave each
    groups: np.ndarray
    ranks: np.ndarray
    resampled_right: np.ndarray
    resampled_images: np.ndarray
    # The rest is multiplied by the site's images, so that a sum gives a weighted mean. All but the first count in UNIT.
    images_with_auc: np.ndarray
    auc_lost: np.ndarray  # the site's true AUC, less that of its joined bins
    auc_moves: np.ndarray  # of its true AUC, in each resample
    calibration_gap: np.ndarray

    @staticmethod
    def shapes(classes: int) -> dict[str, tuple[int, ...]]:
        by_class = dict.fromkeys(("images_by_class", "labels_by_class"), (classes,))
        resampled = dict.fromkeys(("resampled_right", "resampled_images"), (RESAMPLES, classes))
        numbers = dict.fromkeys(("images_with_auc", "auc_lost", "calibration_gap"), (1,))
        tables = {"confusion": (classes, classes), "groups": (classes + 1,), "ranks": (classes, 2, BINS)}
        return {**tables, **by_class, **resampled, **numbers, "auc_moves": (RESAMPLES,)}

    def auc(self) -> Auc | None:
        """The joined bins tell how the sites' images rank against each other, and each site what they hide."""
        binned = ranked_auc(self.ranks[self.images_by_class > 0])
        if binned is None or not (images := int(self.images_with_auc[0])):
            return None
        return Auc(float(np.clip(binned + self.auc_lost[0] / UNIT / images, 0, 1)), self.auc_moves / UNIT / images)

    def is_possible(self) -> bool:
        own = self.images_by_class
        if any((part < 0).any() for part in (self.confusion, self.labels_by_class, self.ranks, self.resampled_right)):
            return False
        return (
            0 < self.groups[-1] <= self.images == self.labels_by_class.sum()
            and np.array_equal(self.ranks.sum(2), BINS * np.stack([self.images - own, own], axis=1))
            and np.array_equal(self.groups[:-1] > 0, own > 0)
            and bool((self.confusion.sum(1) <= own).all() and (self.resampled_right <= self.resampled_images).all())
        )


def coarsened(counts: Counts, most_bins: float, least_patients: int) -> CoarseCounts:
    """At most `most_bins` bins hold images, unless even one bin for each class is more."""
    own = counts.images_by_class
    ranks = _joined(counts.ranks, most_bins)
    auc = counts.auc()
    binned = ranked_auc(ranks[own > 0]) or 0.0
    return CoarseCounts(
        confusion=_without_small_cells(counts, least_patients),
        images_by_class=own,
        labels_by_class=counts.labels_by_class,
        groups=counts.groups,
        ranks=ranks,
        resampled_right=counts.resampled_right,
        resampled_images=counts.resampled_images,
        images_with_auc=np.array([counts.images if auc else 0]),
        auc_lost=_weighted([auc.value - binned if auc else 0], counts.images),
        auc_moves=_weighted(auc.moves if auc else np.zeros(RESAMPLES), counts.images),
        calibration_gap=_weighted([counts.calibration_gap[0] / UNIT / counts.images], counts.images),
    )


def _joined(ranks: np.ndarray, most_bins: float) -> np.ndarray:
    """With two classes, the second's ranks mirror the first's, so they count once."""
    fine = ranks.shape[2]
    bins = BINS
    while True:
        joined = np.add.reduceat(ranks, np.arange(bins) * fine // bins, axis=2)
        if bins == 1 or np.count_nonzero(joined[:1] if len(ranks) == 2 else joined) <= most_bins:
            return (bins * joined).repeat(BINS // bins, axis=2)
        bins //= 2


def _without_small_cells(counts: Counts, least_patients: int) -> np.ndarray:
    """With two classes, every cell follows from the right labels."""
    confusion = counts.confusion
    patients = confusion * (counts.groups[:-1] / counts.images_by_class.clip(min=1))[:, None]
    is_told = (patients >= least_patients) | np.eye(len(confusion), dtype=bool) | (len(confusion) == 2)
    return confusion * is_told


def _weighted(shares: list[float] | np.ndarray, images: int) -> np.ndarray:
    """To four digits, since more could tell one image's probability."""
    return (np.round(shares, 4) * UNIT * images).round().astype(np.int64)
