"""All the images of a run, decoded, with one list of classes for every domain."""

import hashlib
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

import numpy as np

from fedshift.common.classes import agree_on_classes
from fedshift.common.config.catalogue import entry
from fedshift.common.config.reading import Reading
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.protocol.roster import Account
from fedshift.common.text import shown
from fedshift.common.training.pixels import SMALL, stored_side
from fedshift.common.training.seeds import derive
from fedshift.datasets.audit.non_samples import refuse_masks
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.images.frames import first_rows
from fedshift.datasets.images.pixel_cache import Pixels, cached_pixels
from fedshift.datasets.partition.domain import UNLABELLED, Domain
from fedshift.datasets.patients.copies import with_copies_joined
from fedshift.datasets.patients.whole_groups import require_whole_groups
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.dataset import Dataset
from fedshift.datasets.reading.items import Item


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
            if domain.clients is not None:
                digest.update(ascii(domain.clients.tolist()).encode())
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
    notes = [*agreement.notes, *dataset.notes]
    if absent := [name for name in settings.classes if name not in agreement.spellings.values()]:
        notes.append(f"There are no images of these chosen classes: {', '.join(absent)}.")
    ids = {name: agreement.classes.index(common) for name, common in agreement.spellings.items()}
    refuse_masks(dataset.domains, settings)
    require_whole_groups(dataset.domains, settings, follows_the_split=not settings.folds)
    if settings.deal_classes:
        _deal_classes(dataset, ids, len(agreement.classes))
    domains, skipped = decode_domains(dataset, ids, settings, settings)
    domains = with_ranks(with_copies(domains, dataset, settings), agreement.classes, settings)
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
    return dataset.keep(domain, lambda item: item.label is None or item.label in labels, file_types.OTHER_CLASS)


def with_copies(domains: dict[str, Domain], dataset: Dataset, settings: Settings) -> dict[str, Domain]:
    """With an ε, no image may move another, so only exact copies stay together: they have the same hash."""
    if not settings.join_copies or settings.epsilon:
        return domains
    return {
        name: with_copies_joined(name, domain, dataset.domains[name], near_ones_too=is_by_image(domain, settings))
        for name, domain in domains.items()
    }


def is_by_image(domain: Domain, settings: Settings) -> bool:
    """Whether its patients are unknown. The images of the papers' benchmarks have none."""
    return domain.lacks_groups and settings.group_by != "none" and not entry(settings.dataset).is_of_a_paper


def with_ranks(domains: dict[str, Domain], classes: tuple[str, ...], settings: Settings) -> dict[str, Domain]:
    if settings.classes or not settings.earlier_classes or not settings.growing_classes:
        return domains
    ranks = np.array([sorted(classes).index(name) for name in classes])
    return {name: replace(domain, ranks=ranks) for name, domain in domains.items()}


def decode_domains(
    dataset: Dataset, ids: dict[str, int], reading: Reading, network: Settings
) -> tuple[dict[str, Domain], dict[str, str]]:
    """The images that are unlabelled or of a class in `ids`, and the reasons for those that had to be skipped.

    Afterwards the dataset lists only the images that were kept, one for each row, and has passed the others over.
    """
    domains = {}
    unreadable = dict[str, str]()
    listed_labels = {label for labels in dataset.labels.values() for label in labels if label in ids}
    for name in dataset.domains:
        items = _keep_classes(dataset, name, ids)
        pixels, bad = pixels_for(network, [item.path for item in items], reading)
        unreadable.update(bad)
        items = dataset.keep(name, lambda item: item.path not in unreadable, file_types.UNREADABLE)
        labels = np.array([UNLABELLED if item.label is None else ids[item.label] for item in items], dtype=np.int64)
        test, validation = (np.array([item.split == split for item in items], bool) for split in ("test", "validation"))
        clients = np.array([item.client or "" for item in items]) if any(item.client for item in items) else None
        domains[name] = Domain(pixels, labels, test, validation, _groups(items, pixels), clients=clients)
    if unreadable and not reading.skip_unreadable:
        raise UserError(f"{name_unreadable(unreadable)}\nMend or remove them, or use --set skip-unreadable=true.")
    if empty := [name for name, domain in domains.items() if not len(domain.labels)]:
        raise UserError(f"The domain '{empty[0]}' has no readable image of any class of this run.")
    kept = {ids[label] for labels in dataset.labels.values() for label in labels}
    vanished = sorted(label for label in listed_labels if ids[label] not in kept)
    if vanished and not reading.classes:
        raise UserError(f"The class '{vanished[0]}' would vanish. {name_unreadable(unreadable)}")
    return domains, unreadable


def pixels_for(network: Settings, paths: list[str], reading: Reading) -> tuple[Pixels, dict[str, str]]:
    side = stored_side(network.image_size, network.augment)
    return cached_pixels(paths, side, reading, only_hashes=network.caches_frozen and side > SMALL)


def _groups(items: list[Item], pixels: Pixels) -> np.ndarray | None:
    """An image without a group shares one only with its copies, and with the other frames of its file."""
    first = first_rows([item.path for item in items])
    if not any(item.group for item in items) and (first == np.arange(len(items))).all():
        return None
    pairs = zip(items, pixels.digests[first].tolist(), strict=True)
    return np.array([derive(item.group) if item.group else digest for item, digest in pairs], dtype=np.uint64)


def require_labels(listed: dict[str, list[Item]], target: str | None) -> None:
    for name, items in listed.items():
        if name != target and (path := next((item.path for item in items if item.label is None), None)):
            raise UserError(
                f"'{name}' has images that are not in class folders, or have no label in the manifest, such as "
                f"{shown(path)}. The layout is <domain>/<class>/<image>, and only the target of an adaptation run "
                "may go without. To leave a domain out, name the others in --domains."
            )
