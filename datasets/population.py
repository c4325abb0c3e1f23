"""The simulated clients of both scenarios: which images each one holds in each task."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.roster import Member, Roster
from fedshift.common.sites import retained
from fedshift.common.training.seeds import generator
from fedshift.datasets.corpus import UNLABELLED, Corpus, Domain
from fedshift.datasets.splits import MINIMUM_SHARD, apportion, hold_out, shard

Rows = dict[str, np.ndarray]  # domain -> rows of it, oldest domain first


class TooManyClientsError(UserError):
    """A domain has too few images for the clients that are to share it."""


@dataclass
class Holdings:
    """One client's images, task by task."""

    train: list[Rows] = field(default_factory=list)
    scored: list[Rows] = field(default_factory=list)


def populate(corpus: Corpus, settings: Settings) -> dict[str, Holdings]:
    return _incremental(corpus, settings) if corpus.target is None else _adaptation(corpus)


def roster_of(corpus: Corpus, population: dict[str, Holdings]) -> Roster:
    def member(name: str, holdings: Holdings) -> Member:
        train, scored = (
            [sum(map(len, rows.values())) for rows in tasks] for tasks in (holdings.train, holdings.scored)
        )
        arrived = [len(rows.get(domain, ())) for domain, rows in zip(corpus.order, holdings.train, strict=False)]
        return Member(name=name, train=tuple(train), arrived=tuple(arrived), scored=tuple(scored))

    members = [member(*pair) for pair in population.items()]
    return Roster(
        domains=corpus.order,
        classes=corpus.classes,
        target=corpus.target,
        members=tuple(sorted(members, key=lambda member: member.name)),
        fingerprint=corpus.fingerprint(),
        cut={name: domain.fingerprint() for name, domain in corpus.domains.items() if not domain.test.any()},
        earlier=replace(corpus, domains={n: d for n, d in corpus.domains.items() if n in corpus.earlier}).fingerprint(),
        notes=corpus.notes,
        account=corpus.account,
    )


def _incremental(corpus: Corpus, settings: Settings) -> dict[str, Holdings]:
    """Old, in-between and new clients, drawn once at each task boundary.

    A continued run draws the same clients as an unbroken one, but they have no earlier images to train on.
    """
    population: dict[str, Holdings] = {}
    for task, name in enumerate(corpus.order):
        rng, existing = generator(settings.seed, "clients", task), list(population)
        moving = rng.permutation(len(existing))[: math.floor(round(settings.transition * len(existing), 9))]
        added = settings.new_clients if task else settings.clients
        domain = corpus.domains.get(name)
        if domain is not None and name not in settings.earlier_domains:
            _require_images_for(len(moving) + added, name, corpus, settings)
        new = [f"client-{number:04d}" for number in range(len(existing), len(existing) + added)]
        population |= {client: Holdings([{}] * task, [{}] * task) for client in new}
        for holdings in population.values():  # Unless it receives a shard below, a client keeps what it has.
            holdings.train.append(holdings.train[-1] if task else {})
            holdings.scored.append(holdings.scored[-1] if task else {})
        if domain is None:
            continue

        train, scored = split(name, domain, settings)
        receivers = [existing[i] for i in sorted(moving)] + new
        if name in settings.earlier_domains:
            for client, test in zip(population, np.array_split(scored, len(population)), strict=True):
                if len(test):
                    population[client].scored[task] = {**population[client].scored[task], name: test}
            continue
        shares = rng.dirichlet(np.full(len(receivers), settings.concentration))
        shards = shard(train, domain.labels, shares, rng)
        tests = np.split(rng.permutation(scored), apportion(len(scored), shares).cumsum()[:-1])
        for client, rows, test in zip(receivers, shards, tests, strict=True):
            holdings = population[client]
            earlier = holdings.train[task]
            holdings.train[task] = {kept: earlier[kept] for kept in retained(list(earlier), settings.retain)} | {
                name: rows
            }
            if len(test):
                holdings.scored[task] = {**holdings.scored[task], name: np.sort(test)}
    return population


def _require_images_for(receivers: int, name: str, corpus: Corpus, settings: Settings) -> None:
    new = [other for other in corpus.domains if other not in settings.earlier_domains]
    sizes = {other: len(split(other, corpus.domains[other], settings)[0]) for other in new}
    if sizes[name] < MINIMUM_SHARD:
        raise UserError(f"The domain '{name}' has {sizes[name]} training images; it needs {MINIMUM_SHARD} or more.")
    if 0 < receivers <= sizes[name] // MINIMUM_SHARD:
        return
    fitting = max(1, min(*sizes.values(), MINIMUM_SHARD * settings.clients) // MINIMUM_SHARD)
    advice = f"--set clients={fitting} --set new-clients=0 --set transition=1"
    raise TooManyClientsError(
        f"The {sizes[name]} training images of '{name}' cannot go to {receivers} clients: there must be a client, and "
        f"{MINIMUM_SHARD} images for each. Leave the domain out with --domains, or use {advice}"
    )


def split(name: str, domain: Domain, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and the rows to score. With `validation`, the test rows are in neither.

    The domain's own validation images are never trained on. Where it has some, `validation` cuts no others.
    """
    train, scored = np.flatnonzero(domain.train), np.flatnonzero(domain.test)
    if not len(scored):
        # Not the run's seed: validation images of one seed would then be test images of another.
        rng = generator(settings.split_seed, "test", name)
        train, scored = hold_out(train, domain.labels, settings.test_fraction, rng)
    if settings.validation and domain.validation.any():
        return train, np.flatnonzero(domain.validation)
    if settings.validation:
        return hold_out(train, domain.labels, settings.validation, generator(settings.seed, "validation", name))
    return train, scored


def _adaptation(corpus: Corpus) -> dict[str, Holdings]:
    """One client per domain."""
    population = {}
    for name, domain in corpus.domains.items():
        train, scored = adaptation_rows(domain, name == corpus.target)
        if len(train) < MINIMUM_SHARD:
            raise UserError(f"The domain '{name}' has {len(train)} training images; it needs {MINIMUM_SHARD} or more.")
        population[name] = Holdings([{name: train}], [{name: scored} if len(scored) else {}])
    return population


def adaptation_rows(domain: Domain, is_target: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and to score. A target without a test folder is scored on the images that it adapts to."""
    train = np.flatnonzero(domain.train)
    if not is_target:
        return train, train[:0]
    scored = np.flatnonzero(domain.test) if domain.test.any() else train
    # Paths are sorted by class folder. Order by content, so that not even the order reveals a label.
    train = train[np.argsort(domain.pixels.digests[train], kind="stable")]
    return train, scored if (domain.labels[scored] != UNLABELLED).all() else scored[:0]
