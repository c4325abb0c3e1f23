"""From images to their groups, such as patients. docs/guides/decisions.md states the rules."""

from dataclasses import dataclass, replace

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.counts import Counts, count
from fedshift.common.evaluation.positive_class import positive_class


@dataclass(frozen=True)
class Groups:
    """The groups of some images, in the order of their names."""

    names: np.ndarray
    member: np.ndarray  # each image's group

    @classmethod
    def of(cls, names: np.ndarray) -> "Groups":
        return cls(*np.unique(names, return_inverse=True))

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.member)

    def probabilities(self, of_images: np.ndarray) -> np.ndarray:
        """The mean of each group's images. No label has a say in it."""
        sums = np.zeros((len(self.names), of_images.shape[1]))
        np.add.at(sums, self.member, of_images)
        return sums / self.sizes[:, None]

    def labels(self, of_images: np.ndarray, positive: int | None) -> np.ndarray:
        """The `positive` class if any image has it. Otherwise the most frequent label, and of equals the first."""
        votes = np.zeros((len(self.names), of_images.max() + 1))
        np.add.at(votes, (self.member, of_images), 1)
        if positive is not None and positive < votes.shape[1]:
            votes[votes[:, positive] > 0, positive] = np.inf
        return votes.argmax(1)


@dataclass(frozen=True)
class Cases:
    """Images or groups that one model has scored."""

    probabilities: np.ndarray
    labels: np.ndarray
    units: np.ndarray  # a number for each one's group
    calibration: Calibration

    @property
    def predicted(self) -> np.ndarray:
        return self.calibration.labels(self.probabilities)

    def counts(self) -> Counts:
        return count(self.probabilities, self.predicted, self.labels, self.units)

    def subset(self, chosen: np.ndarray) -> "Cases":
        return Cases(self.probabilities[chosen], self.labels[chosen], self.units[chosen], self.calibration)

    def by_group(self, settings: Settings, classes: tuple[str, ...]) -> "Cases":
        """One case for each group."""
        groups = Groups.of(self.units)
        labels = groups.labels(self.labels, positive_for(self.calibration, settings, classes))
        return replace(self, probabilities=groups.probabilities(self.probabilities), labels=labels, units=groups.names)


def positive_for(calibration: Calibration, settings: Settings, classes: tuple[str, ...]) -> int | None:
    """That of a model's threshold, or else the one that the settings or the names tell."""
    return positive_class(settings, classes) if calibration.threshold is None else calibration.positive
