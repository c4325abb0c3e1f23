"""All the images of a run, decoded, with one list of classes for every domain."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedshift.common.config.settings import Scenario, Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import agree, check_classes, match_domain
from fedshift.common.training.pixels import stored_side
from fedshift.datasets.cache import Pixels, cached_pixels
from fedshift.datasets.decode import name_unreadable
from fedshift.datasets.demo import demo_folder
from fedshift.datasets.items import Item
from fedshift.datasets.sources import list_domains

UNLABELLED = -1


@dataclass(frozen=True)
class Domain:
    pixels: Pixels
    labels: np.ndarray  # class ids, or UNLABELLED
    test: np.ndarray  # true for images that came from a test folder

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pixels.digests.tobytes() + self.labels.tobytes()).hexdigest()[:32]


@dataclass(frozen=True)
class Corpus:
    domains: dict[str, Domain]
    classes: tuple[str, ...]
    target: str | None
    earlier: tuple[str, ...] = ()  # what the run in `init-from` learnt; these need not be among `domains`
    notes: tuple[str, ...] = ()  # what the user should know about how the data was read

    @property
    def order(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.earlier, *self.domains]))

    def fingerprint(self) -> str:
        """Changes with any image, split or label that training can see."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for name, domain in self.domains.items():
            if name == self.target:
                digest.update(np.sort(domain.pixels.digests[~domain.test]).tobytes())
            else:
                digest.update(domain.pixels.digests.tobytes() + domain.labels.tobytes() + domain.test.tobytes())
        return digest.hexdigest()[:32]


def load_corpus(settings: Settings, scenario: Scenario) -> Corpus:
    data, earlier = Path(settings.data) if settings.data else demo_folder(), settings.earlier_domains
    listed = list_domains(data, settings.domains, earlier, settings.split_lists)
    if listed.keys() <= set(earlier):
        raise UserError(f"There is no new domain to learn: the run in --init-from has learnt {', '.join(earlier)}.")
    target = _target(settings, list(listed)) if scenario == "adaptation" else None
    require_labels(listed, target)
    held = {name: {item.label for item in items if item.label} for name, items in listed.items()}
    agreement = agree(held, target, settings.earlier_classes or settings.classes)
    check_classes(agreement, held, target, settings.classes)
    notes = list(agreement.notes)
    if absent := [name for name in settings.classes if name not in agreement.spellings.values()]:
        notes.append(f"There are no images of these chosen classes: {', '.join(absent)}.")
    ids = {name: agreement.classes.index(common) for name, common in agreement.spellings.items()}
    domains, skipped = decode_domains(listed, ids, settings)
    if skipped:
        notes.append(f"{name_unreadable(skipped)}\nThey are left out, as skip-unreadable=true.")
    return Corpus(domains, agreement.classes, target, earlier, tuple(notes))


def decode_domains(
    listed: dict[str, list[Item]], ids: dict[str, int], settings: Settings
) -> tuple[dict[str, Domain], dict[str, str]]:
    """The images that are unlabelled or of a class in `ids`, and the reasons for those that had to be skipped.

    Afterwards `listed` holds only the images that were kept, one for each row.
    """
    domains, unreadable = {}, dict[str, str]()
    for name, items in listed.items():
        items = [item for item in items if item.label is None or item.label in ids]
        pixels, bad = cached_pixels([item.path for item in items], stored_side(settings.image_size, settings.augment))
        listed[name] = items = [item for item in items if item.path not in bad]
        labels = np.array([UNLABELLED if item.label is None else ids[item.label] for item in items], dtype=np.int64)
        domains[name] = Domain(pixels, labels, np.array([item.test for item in items], dtype=bool))
        unreadable |= bad
    if unreadable and not settings.skip_unreadable:
        raise UserError(f"{name_unreadable(unreadable)}\nMend or remove them, or use --set skip-unreadable=true.")
    if empty := [name for name, domain in domains.items() if not len(domain.labels)]:
        raise UserError(f"The domain '{empty[0]}' has no readable image of any class of this run.")
    return domains, unreadable


def require_labels(listed: dict[str, list[Item]], target: str | None) -> None:
    for name, items in listed.items():
        if name != target and (path := next((item.path for item in items if item.label is None), None)):
            raise UserError(
                f"'{name}' has images that are not in class folders, or have no label in the manifest, such as {path}. "
                "The layout is <domain>/<class>/<image>, and only the target of an adaptation run may go without. "
                "To leave a domain out, name the others in --domains."
            )


def _target(settings: Settings, names: list[str]) -> str:
    if len(names) < 2:
        raise UserError(f"Adaptation needs a target and at least one source, but the only domain is '{names[0]}'.")
    if settings.target is None:
        if settings.dataset == "demo":
            return names[-1]
        raise UserError(f"Name the target domain with --target. Choose from: {', '.join(names)}.")
    if (target := match_domain(settings.target, names)) is None:
        raise UserError(f"The target '{settings.target}' is not among the domains. {suggest(settings.target, names)}")
    return target
