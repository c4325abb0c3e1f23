"""Counting the patients behind what a site would send. Where none are known, an image and its copies count as one."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from itertools import pairwise

import numpy as np
from torch import Tensor

from fedshift.datasets.partition.clients import Rows
from fedshift.datasets.partition.corpus import Corpus


def patients_of(corpus: Corpus, rows: Rows) -> np.ndarray:
    """A number for each row, which its patient's other rows share."""
    parts = [corpus.domains[name].group_of(part) for name, part in rows.items()]
    return np.concatenate(parts) if parts else np.empty(0, np.uint64)


def labels_of(corpus: Corpus, rows: Rows) -> np.ndarray:
    return np.concatenate([corpus.domains[name].labels[part] for name, part in rows.items()])


def hash_folds(patients: np.ndarray, count: int) -> np.ndarray:
    """A patient's fold depends on no other patient, so it is the same at a site as among pooled images."""
    return (patients % count).astype(np.int64)


def without_thin_folds(folds: np.ndarray, patients: np.ndarray, needs: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """Join patients' folds until each fold has none, or at least so many, of each set of images in `needs`.

    The first fold always gets some, so that a set which is too small even whole lies with every other site's there.
    Patients only ever move to a lower fold, so this ends.
    """
    folds = folds.copy()
    while move := next(filter(None, (_thin_pair(folds[each], patients[each], least) for each, least in needs)), None):
        moving, destination = move
        folds[np.isin(patients, moving)] = destination
    return folds


def _thin_pair(folds: np.ndarray, patients: np.ndarray, least: int) -> tuple[np.ndarray, int] | None:
    """Of two neighbouring folds of which one is thin: the higher one's patients, and the lower."""
    members = {fold: np.unique(patients[folds == fold]) for fold in np.union1d(0, folds).tolist()}
    for higher, lower in pairwise(reversed(members)):
        if min(len(members[higher]), len(members[lower])) < least:
            return members[higher], lower
    return None


def count_patients(corpus: Corpus, rows: Rows) -> int:
    return len(np.unique(patients_of(corpus, rows)))


def without_rare_classes(corpus: Corpus, rows: Rows, least: int, exempt: Collection[str]) -> Rows:
    """A class's sums, or its row of a classifier, would describe the one or two patients who have it."""
    labels = {name: corpus.domains[name].labels[part] for name, part in rows.items()}
    everyone = np.concatenate(list(labels.values()))
    patients = patients_of(corpus, rows)
    kept = [
        label
        for label in np.unique(everyone)
        if corpus.classes[label] in exempt or len(np.unique(patients[everyone == label])) >= least
    ]
    remaining = {name: part[np.isin(labels[name], kept)] for name, part in rows.items()}
    return {name: part for name, part in remaining.items() if len(part)}


class PatientsUsed:
    """It follows each use that a method makes of its images, since the settings can make any of them tiny."""

    def __init__(self, patients: np.ndarray) -> None:
        self._patients = patients
        self._uses = defaultdict[Hashable, set[int]](set)

    def note(self, use: Hashable, index: Tensor) -> None:
        self._uses[use].update(self._patients[index.numpy()].tolist())

    def fewest(self) -> int:
        return min(map(len, self._uses.values()), default=len(np.unique(self._patients)))
