"""Counting the patients behind what a site would send. Where none are known, an image and its copies count as one."""

from collections import defaultdict
from collections.abc import Collection, Hashable

import numpy as np
from torch import Tensor

from fedshift.datasets.partition.clients import Rows
from fedshift.datasets.partition.corpus import Corpus


def patients_of(corpus: Corpus, rows: Rows) -> np.ndarray:
    """A number for each row, which its patient's other rows share."""
    parts = [corpus.domains[name].group_of(part) for name, part in rows.items()]
    return np.concatenate(parts) if parts else np.empty(0, np.uint64)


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
