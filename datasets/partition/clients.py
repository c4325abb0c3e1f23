"""The clients of a run, and which images each one holds in each task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.protocol.roster import Member, Roster
from fedshift.datasets.partition.corpus import Corpus, is_by_image
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.splits import MINIMUM_SHARD

Rows = dict[str, np.ndarray]  # domain -> rows of it, oldest domain first


class Split(NamedTuple):
    """Rows of one domain."""

    train: np.ndarray
    scored: np.ndarray
    calibration: np.ndarray


class TooManyClientsError(UserError):
    """A domain has too few images for the clients that are to share it."""


@dataclass
class Holdings:
    """One client's images, task by task."""

    train: list[Rows] = field(default_factory=list)
    scored: list[Rows] = field(default_factory=list)
    calibration: Rows = field(default_factory=dict)  # for the final model
    folds: Rows = field(default_factory=dict)  # in a comparison of one run, the fold of each of a domain's rows
    unseen: Rows = field(default_factory=dict)  # of a domain that is no task, and is scored after each


def count(rows: Rows) -> int:
    return sum(map(len, rows.values()))


class Partitioner(ABC):
    """A scenario's side of the data: it deals the images to simulated clients, and a real site's own to its tasks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def target_among(self, domains: Sequence[str]) -> str | None:
        """The domain of a simulation whose labels must not reach training."""
        return None

    def settled(self, corpus: Corpus) -> Settings:
        """The settings of a simulation, with what only the data can tell."""
        return self.settings.model_copy(update={"domains": corpus.order, "target": corpus.target})

    @abstractmethod
    def populate(self, corpus: Corpus) -> dict[str, Holdings]:
        """The clients of a simulation."""

    @abstractmethod
    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        """What a real site reports of each of its domains, before the run is agreed."""

    @abstractmethod
    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        """A real site's domains under the names that its holdings use, and those holdings."""

    def arrived(self, rows: Rows, task: int) -> Rows:
        """Those of a client's training images that are new in the task."""
        return rows

    def ahead(self, holdings: Holdings, task: int) -> Rows:
        """The images that a client scores after the task, although the model has not learnt their domain."""
        return {}

    def scored_as(self, client: str, domain: str) -> str:
        """The name in `settings.domains` under which a client's images of the domain count."""
        return domain

    def held(self, client: str, rows: Rows) -> tuple[int, ...]:
        """What a method finds in its client's `held`."""
        return tuple(sorted({self.settings.domains.index(self.scored_as(client, domain)) for domain in rows}))

    def class_tasks(self, corpus: Corpus) -> tuple[int, ...]:
        """The task in which each class arrives, if they differ."""
        return ()

    def remarks(self, corpus: Corpus) -> list[str]:
        """What the user of a simulation should be warned of."""
        return []

    def roster(self, corpus: Corpus, population: dict[str, Holdings]) -> Roster:
        def member(name: str, holdings: Holdings) -> Member:
            return Member(
                name=name,
                train=tuple(map(count, holdings.train)),
                arrived=tuple(count(self.arrived(rows, task)) for task, rows in enumerate(holdings.train)),
                scored=tuple(map(count, holdings.scored)),
                ahead=tuple(count(self.ahead(holdings, task)) for task in range(len(holdings.scored))),
                calibration=count(holdings.calibration),
                domains=tuple(dict.fromkeys(domain for rows in holdings.train for domain in rows)),
            )

        earlier = {name: domain for name, domain in corpus.domains.items() if name in corpus.earlier}
        return Roster(
            domains=corpus.order,
            classes=corpus.classes,
            target=corpus.target,
            hold_out=self.settings.hold_out,
            class_tasks=self.class_tasks(corpus),
            members=tuple(member(name, population[name]) for name in sorted(population)),
            fingerprint=corpus.fingerprint(),
            cut={name: domain.fingerprint() for name, domain in corpus.domains.items() if not domain.test.any()},
            earlier=replace(corpus, domains=earlier, classes=self.settings.earlier_classes).fingerprint(),
            has_groups=any(domain.groups is not None for domain in corpus.domains.values()),
            ungrouped=tuple(name for name, domain in corpus.domains.items() if domain.groups is None),
            by_image=tuple(name for name, domain in corpus.domains.items() if is_by_image(domain, self.settings)),
            notes=(*corpus.notes, *self.remarks(corpus)),
            account=corpus.account,
        )


def require_enough(domain: str, training_images: int) -> None:
    if training_images < MINIMUM_SHARD:
        raise UserError(
            f"The domain '{domain}' has {training_images} training images; it needs {MINIMUM_SHARD} or more."
        )


def one_task(splits: dict[str, Split]) -> Holdings:
    return Holdings([rows_for("train", splits)], [rows_for("scored", splits)], rows_for("calibration", splits))


def rows_for(purpose: str, splits: dict[str, Split]) -> Rows:
    return {name: rows for name, split in splits.items() if len(rows := getattr(split, purpose))}
