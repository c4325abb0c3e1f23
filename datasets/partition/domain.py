"""One domain's decoded images, with their labels, splits and groups."""

import hashlib
from dataclasses import dataclass

import numpy as np

from fedshift.common.training.seeds import derive
from fedshift.datasets.images.pixel_cache import Pixels

UNLABELLED = -1


@dataclass(frozen=True)
class Domain:
    pixels: Pixels
    labels: np.ndarray  # class ids, or UNLABELLED
    test: np.ndarray  # true for the images that the data itself sets aside for testing
    validation: np.ndarray  # likewise
    groups: np.ndarray | None = None  # a number for each image's group, which depends on the group's name alone
    joined: np.ndarray | None = None  # likewise with copies joined, if that changes anything
    salt: str = ""  # a real site's secret, for `lots`
    ranks: np.ndarray | None = None  # of the classes in name order, if their ids are in another
    clients: np.ndarray | None = None  # the name of each image's client, or "", if the data gives any

    @property
    def strata(self) -> np.ndarray:
        """The labels by which it is split. They do not depend on whether a class came in this run or an earlier."""
        return self.labels if self.ranks is None else self.ranks[self.labels]

    @property
    def train(self) -> np.ndarray:
        return ~(self.test | self.validation)

    @property
    def together(self) -> np.ndarray | None:
        """Rows with one number stay on one side of every split. None if each row is free."""
        return self.groups if self.joined is None else self.joined

    @property
    def lacks_groups(self) -> bool:
        """Whether any of its images has none."""
        return self.groups is None or bool((self.groups == self.pixels.digests).any())

    def content(self) -> bytes:
        """Runs store hashes of this, so it is part of their format."""
        validation = self.validation.tobytes() if self.validation.any() else b""
        groups = b"" if self.together is None else self.together.tobytes()
        order = self.strata[np.unique(self.labels, return_index=True)[1]].argsort()
        reordered = order.tobytes() if (np.diff(order) < 0).any() else b""
        return self.pixels.digests.tobytes() + self.labels.tobytes() + validation + groups + reordered

    def group_of(self, rows: np.ndarray) -> np.ndarray:
        """In a domain without groups, an image shares one only with its copies."""
        return (self.pixels.digests if self.together is None else self.together)[rows]

    def hash_draws(self, *occasion: int | str) -> np.ndarray:
        """A number from 0 to 1 for each row, which depends on its group, or else its image, and on no other row.

        Differential privacy needs this: in a stratified split, one more image can move many others.
        """
        units = self.group_of(np.arange(len(self.labels))).tolist()
        return np.array([derive(self.salt, *occasion, unit) >> 11 for unit in units]) / 2**52

    def units(self, rows: np.ndarray) -> np.ndarray:
        """What is resampled together: a number for each row's group, which nobody without its images can tell."""
        digests = self.pixels.digests
        return (digests if self.together is None else least_in_each(self.together, digests))[rows]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.content()).hexdigest()[:32]


def least_in_each(groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For each row, the least of the numbers in its group."""
    _, member = np.unique(groups, return_inverse=True)
    least = np.full(len(member), np.iinfo(np.uint64).max, dtype=np.uint64)
    np.minimum.at(least, member, numbers)
    return least[member]
