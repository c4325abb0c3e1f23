"""All the images of a run, decoded, with one list of classes for every domain."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedshift.common.config.settings import Scenario, Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.training.pixels import stored_side
from fedshift.datasets.cache import Pixels, cached_pixels
from fedshift.datasets.demo import demo_folder
from fedshift.datasets.folders import Item, list_domains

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
    listed = list_domains(data, settings.domains, earlier)
    if listed.keys() <= set(earlier):
        raise UserError(f"There is no new domain to learn: the run in --init-from has learnt {', '.join(earlier)}.")
    target = _target(settings, list(listed)) if scenario == "adaptation" else None
    classes = _classes(listed, target, settings.earlier_classes)
    ids = {name: number for number, name in enumerate(classes)}
    domains, problems = {}, []
    for name, items in listed.items():
        try:
            pixels = cached_pixels([item.path for item in items], stored_side(settings.image_size, settings.augment))
        except UserError as error:
            problems.append(str(error))
            continue
        labels = np.array([UNLABELLED if item.label is None else ids[item.label] for item in items], dtype=np.int64)
        domains[name] = Domain(pixels, labels, np.array([item.test for item in items]))
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return Corpus(domains, classes, target, earlier)


def _target(settings: Settings, names: list[str]) -> str:
    if len(names) < 2:
        raise UserError(f"Adaptation needs a target and at least one source, but the only domain is '{names[0]}'.")
    if settings.target is None:
        if settings.dataset == "demo":
            return names[-1]
        raise UserError(f"Name the target domain with --target. Choose from: {', '.join(names)}.")
    if settings.target not in names:
        raise UserError(f"The target '{settings.target}' is not among the domains. {suggest(settings.target, names)}")
    return settings.target


def _classes(listed: dict[str, list[Item]], target: str | None, earlier: tuple[str, ...]) -> tuple[str, ...]:
    """The target has no say in the list, since its labels must not influence the model."""
    classes: set[str] = set()
    for name, items in listed.items():
        if name == target:
            continue
        if unlabelled := [item.path for item in items if item.label is None]:
            raise UserError(
                f"The images in {unlabelled[0].parent} are not in class folders. The layout is "
                "<domain>/<class>/<image>, and only the target of an adaptation run may go without classes."
            )
        classes.update(item.label for item in items if item.label)
    if earlier:
        if unknown := classes - set(earlier):
            raise UserError(f"The run in --init-from has no class '{min(unknown)}'. {suggest(min(unknown), earlier)}")
        return earlier
    if len(classes) < 2:
        raise UserError(f"A classifier needs at least two classes, but there is only '{min(classes)}'.")
    if target and (unknown := {item.label for item in listed[target] if item.label} - classes):
        raise UserError(
            f"The target '{target}' has a class folder '{min(unknown)}' that no source has. "
            f"{suggest(min(unknown), classes)} Unlabelled images go directly into the target's folder."
        )
    return tuple(sorted(classes))
