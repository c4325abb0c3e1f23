"""All the images of a run, decoded, with one list of classes for every domain."""

import hashlib
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

import numpy as np

from fedshift.common.classes import agree_on_classes
from fedshift.common.config.reading import Reading
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.roster import Account
from fedshift.common.text import shown
from fedshift.common.training.pixels import stored_side
from fedshift.common.training.seeds import derive
from fedshift.datasets import formats
from fedshift.datasets.cache import Pixels, cached_pixels
from fedshift.datasets.decode import name_unreadable
from fedshift.datasets.items import Item
from fedshift.datasets.sources import Dataset
from fedshift.datasets.suspects import warn_of_masks

UNLABELLED = -1


@dataclass(frozen=True)
class Domain:
    pixels: Pixels
    labels: np.ndarray  # class ids, or UNLABELLED
    test: np.ndarray  # true for the images that the data itself sets aside for testing
    validation: np.ndarray  # likewise
    groups: np.ndarray | None = None  # a number for each image's group, which depends on the group's name alone
    salt: str = ""  # a real site's secret, for `lots`
    ranks: np.ndarray | None = None  # of the classes in name order, if their ids are in another

    @property
    def strata(self) -> np.ndarray:
        """The labels by which it is split. They do not depend on whether a class came in this run or an earlier."""
        return self.labels if self.ranks is None else self.ranks[self.labels]

    @property
    def train(self) -> np.ndarray:
        return ~(self.test | self.validation)

    def content(self) -> bytes:
        """Runs store hashes of this, so it is part of their format."""
        validation = self.validation.tobytes() if self.validation.any() else b""
        groups = b"" if self.groups is None else self.groups.tobytes()
        order = self.strata[np.unique(self.labels, return_index=True)[1]].argsort()
        reordered = order.tobytes() if (np.diff(order) < 0).any() else b""
        return self.pixels.digests.tobytes() + self.labels.tobytes() + validation + groups + reordered

    def group_of(self, rows: np.ndarray) -> np.ndarray:
        """In a domain without groups, an image shares one only with its copies."""
        return (self.pixels.digests if self.groups is None else self.groups)[rows]

    def lots(self, *occasion: int | str) -> np.ndarray:
        """A number from 0 to 1 for each row, which depends on its group, or else its image, and on no other row.

        Differential privacy needs this: in a stratified split, one more image can move many others.
        """
        units = self.group_of(np.arange(len(self.labels))).tolist()
        return np.array([derive(self.salt, *occasion, unit) >> 11 for unit in units]) / 2**52

    def units(self, rows: np.ndarray) -> np.ndarray:
        """What is resampled together: a number for each row's group, which nobody without its images can tell."""
        digests = self.pixels.digests[rows]
        if self.groups is None:
            return digests
        _, member = np.unique(self.groups, return_inverse=True)
        least = np.full(len(member), np.iinfo(np.uint64).max, dtype=np.uint64)
        np.minimum.at(least, member, self.pixels.digests)
        return least[member[rows]]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.content()).hexdigest()[:32]


@dataclass(frozen=True)
class Corpus:
    domains: dict[str, Domain]
    classes: tuple[str, ...]
    target: str | None
    earlier: tuple[str, ...] = ()  # what the run in `init-from` learnt; these need not be among `domains`
    notes: tuple[str, ...] = ()  # what the user should be warned of
    account: Account = field(default_factory=Account)

    @property
    def order(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.earlier, *self.domains]))

    def fingerprint(self) -> str:
        """Changes with any image, split or label that training can see."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for name, domain in self.domains.items():
            if name == self.target:
                digest.update(np.sort(domain.pixels.digests[domain.train]).tobytes())
            else:
                digest.update(domain.content() + domain.test.tobytes())
        return digest.hexdigest()[:32]


def corpus_of(dataset: Dataset, settings: Settings, choose_target: Callable[[list[str]], str | None]) -> Corpus:
    """Raises a UserError for data that no run with these settings could use."""
    earlier = settings.earlier_domains
    listing = dataset.fingerprint()
    dataset.require_every_class(settings.classes)
    if dataset.domains.keys() <= set(earlier):
        raise UserError(f"There is no new domain to learn: the run in --init-from has learnt {', '.join(earlier)}.")
    target = choose_target(list(dataset.domains))
    require_labels(dataset.domains, target)
    agreement = agree_on_classes(dataset.labels, target, settings)
    notes = [*agreement.notes, *dataset.notes, *warn_of_masks(dataset.domains)]
    if absent := [name for name in settings.classes if name not in agreement.spellings.values()]:
        notes.append(f"There are no images of these chosen classes: {', '.join(absent)}.")
    ids = {name: agreement.classes.index(common) for name, common in agreement.spellings.items()}
    if settings.deal_classes:
        _deal_classes(dataset, ids, len(agreement.classes))
    domains, skipped = decode_domains(dataset, ids, settings, stored_side(settings.image_size, settings.augment))
    domains = with_ranks(domains, agreement.classes, settings)
    if skipped:
        notes.append(f"{name_unreadable(skipped)}\nThey are left out, as skip-unreadable=true.")
    account = dataset.account(agreement.classes).model_copy(update={"listing": listing})
    return Corpus(domains, agreement.classes, target, earlier, tuple(notes), account)


def _deal_classes(dataset: Dataset, ids: dict[str, int], classes: int) -> None:
    """Each domain keeps the classes of the tasks before it, and brings its even share of the others."""
    for task, name in enumerate(dataset.domains, 1):
        arrived = max(2, math.ceil(classes * task / len(dataset.domains)))
        _keep_classes(dataset, name, {label for label, place in ids.items() if place < arrived})


def _keep_classes(dataset: Dataset, domain: str, labels: Container[str]) -> list[Item]:
    return dataset.keep(domain, lambda item: item.label is None or item.label in labels, formats.OTHER_CLASS)


def with_ranks(domains: dict[str, Domain], classes: tuple[str, ...], settings: Settings) -> dict[str, Domain]:
    if settings.classes or not settings.earlier_classes or not settings.growing_classes:
        return domains
    ranks = np.array([sorted(classes).index(name) for name in classes])
    return {name: replace(domain, ranks=ranks) for name, domain in domains.items()}


def decode_domains(
    dataset: Dataset, ids: dict[str, int], reading: Reading, side: int
) -> tuple[dict[str, Domain], dict[str, str]]:
    """The images that are unlabelled or of a class in `ids`, and the reasons for those that had to be skipped.

    Afterwards the dataset lists only the images that were kept, one for each row, and has passed the others over.
    """
    domains = {}
    unreadable = dict[str, str]()
    listed_labels = {label for labels in dataset.labels.values() for label in labels if label in ids}
    for name in dataset.domains:
        items = _keep_classes(dataset, name, ids)
        pixels, bad = cached_pixels([item.path for item in items], side, reading)
        unreadable.update(bad)
        items = dataset.keep(name, lambda item: item.path not in unreadable, formats.UNREADABLE)
        labels = np.array([UNLABELLED if item.label is None else ids[item.label] for item in items], dtype=np.int64)
        test, validation = (np.array([item.split == split for item in items], bool) for split in ("test", "validation"))
        domains[name] = Domain(pixels, labels, test, validation, _groups(items, pixels))
    if unreadable and not reading.skip_unreadable:
        raise UserError(f"{name_unreadable(unreadable)}\nMend or remove them, or use --set skip-unreadable=true.")
    if empty := [name for name, domain in domains.items() if not len(domain.labels)]:
        raise UserError(f"The domain '{empty[0]}' has no readable image of any class of this run.")
    kept = {ids[label] for labels in dataset.labels.values() for label in labels}
    vanished = sorted(label for label in listed_labels if ids[label] not in kept)
    if vanished and not reading.classes:
        raise UserError(f"The class '{vanished[0]}' would vanish. {name_unreadable(unreadable)}")
    return domains, unreadable


def _groups(items: list[Item], pixels: Pixels) -> np.ndarray | None:
    """An image without a group shares one only with its copies."""
    if not any(item.group for item in items):
        return None
    pairs = zip(items, pixels.digests.tolist(), strict=True)
    return np.array([derive(item.group) if item.group else digest for item, digest in pairs], dtype=np.uint64)


def require_labels(listed: dict[str, list[Item]], target: str | None) -> None:
    for name, items in listed.items():
        if name != target and (path := next((item.path for item in items if item.label is None), None)):
            raise UserError(
                f"'{name}' has images that are not in class folders, or have no label in the manifest, such as "
                f"{shown(path)}. The layout is <domain>/<class>/<image>, and only the target of an adaptation run "
                "may go without. To leave a domain out, name the others in --domains."
            )
