"""Each domain is cut into shards when it arrives, by the protocol of arXiv:2405.13900."""

import math
from functools import cached_property

import numpy as np

from fedshift.common.classes import arrival_tasks
from fedshift.common.config.settings import Settings
from fedshift.common.names import match_domain
from fedshift.common.protocol.site_messages import retained, trained_on
from fedshift.common.scenarios.incremental import tasks_among
from fedshift.common.training.seeds import generator
from fedshift.datasets.partition.clients import (
    Holdings,
    Rows,
    Split,
    TooManyClientsError,
    require_enough,
    rows_for,
)
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.label_skew import cut_by_class
from fedshift.datasets.partition.splits import MINIMUM_SHARD, apportion, deal_groups, shard
from fedshift.datasets.partition.splitter import Splitter
from fedshift.datasets.scenarios.supervised import SupervisedPartitioner, names_clients, without_scored_patients


class IncrementalPartitioner(SupervisedPartitioner):
    @cached_property
    def _tasks(self) -> tuple[str, ...]:
        return tasks_among(self.settings.domains, self.settings)

    def populate(self, corpus: Corpus) -> dict[str, Holdings]:
        hold_out = self.settings.hold_out
        splits = self.offer("", corpus.domains)
        if hold_out and self._has_shared_patients(corpus):
            splits = without_scored_patients(corpus, splits)
        learnt = {name: split for name, split in splits.items() if name != hold_out}
        if names_clients(corpus):
            population = self._as_named(corpus, learnt)
        else:
            population = _draw_clients(corpus, learnt, self.settings)
        if hold_out:
            population.setdefault(hold_out, self._in_turn({})).unseen[hold_out] = splits[hold_out].scored
        return population

    def _as_named(self, corpus: Corpus, splits: dict[str, Split]) -> dict[str, Holdings]:
        clients: dict[str, dict[str, Split]] = {}
        for name, split in splits.items():
            if name not in corpus.earlier:
                require_enough(name, len(split.train))
            for client, part in self._named_clients(name, corpus.domains[name], split).items():
                clients.setdefault(client, {})[name] = part
        return {client: self._in_turn(own) for client, own in clients.items()}

    def remarks(self, corpus: Corpus) -> list[str]:
        return self._remarks_on_patients(corpus) if self.settings.hold_out else []

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        """The domains are divided in the order in which they arrive, so that a later one changes no earlier split."""
        order = [*self.settings.earlier_domains, *self.settings.domains, *sorted(domains)]
        names = dict.fromkeys(found for name in order if (found := match_domain(name, domains)))
        splitter = Splitter(self.settings)
        splits = {name: splitter.split(name, domains[name]) for name in tasks_among(list(names), self.settings)}
        return splits | {name: self._unseen(name, domains[name], splitter) for name in names if name not in splits}

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        order = self.settings.domains
        domains = {agreed: domain for name, domain in domains.items() if (agreed := match_domain(name, order))}
        return domains, self._in_turn(self.offer(site, domains))

    def _in_turn(self, splits: dict[str, Split]) -> Holdings:
        """Of a client that gets its own images of each domain when that arrives."""
        settings, order = self.settings, self._tasks
        new = {name for name in splits if name not in settings.earlier_domains and len(splits[name].train)}
        train = [{name: splits[name].train for name in names} for names in trained_on(order, new, settings.retain)]
        tested = rows_for("scored", splits)
        so_far = [order[: task + 1] for task in range(len(order))]
        scored = [{name: tested[name] for name in names if name in tested} for names in so_far]
        return Holdings(train, scored, rows_for("calibration", splits))

    def class_tasks(self, corpus: Corpus) -> tuple[int, ...]:
        """A class that only a held-out domain has comes after every domain."""
        held = {name: [corpus.classes[label] for label in np.unique(d.labels)] for name, d in corpus.domains.items()}
        tasks = tasks_among(corpus.order, self.settings)
        arrivals = arrival_tasks(corpus.classes, tasks, held, self.settings)
        return tuple(task if task < len(tasks) else len(corpus.order) for task in arrivals)

    def arrived(self, rows: Rows, task: int) -> Rows:
        return {name: part for name, part in rows.items() if name == self._tasks[task]}

    def ahead(self, holdings: Holdings, task: int) -> Rows:
        to_come = self._tasks[task + 1 :] if self.settings.score_ahead else ()
        return {name: part for name, part in holdings.scored[-1].items() if name in to_come} | holdings.unseen

    def held(self, client: str, rows: Rows) -> tuple[int, ...]:
        return tuple(sorted(map(self._tasks.index, rows)))


def _draw_clients(corpus: Corpus, splits: dict[str, Split], settings: Settings) -> dict[str, Holdings]:
    """Old, in-between and new clients, drawn once at each task boundary.

    A continued run draws the same clients as an unbroken one, but they have no earlier images to train on.
    """
    population: dict[str, Holdings] = {}
    for task, name in enumerate(tasks_among(corpus.order, settings)):
        rng = generator(settings.seed, "clients", task)
        existing = list(population)
        receiving, added = _old_and_new_receivers(len(existing), settings)
        moving = rng.permutation(len(existing))[:receiving]
        domain = corpus.domains.get(name)
        if domain is not None and name not in settings.earlier_domains:
            _require_images_for(len(moving) + added, name, splits, settings)
        new = [f"client-{number:04d}" for number in range(len(existing), len(existing) + added)]
        population |= {client: Holdings([{}] * task, [{}] * task) for client in new}
        for holdings in population.values():  # Unless it receives a shard below, a client keeps what it has.
            holdings.train.append(holdings.train[-1] if task else {})
            holdings.scored.append(holdings.scored[-1] if task else {})
        if domain is None:
            continue

        _, scored, calibration = splits[name]
        if len(calibration):  # Only counts are taken of them, so one client can do it for all.
            next(iter(population.values())).calibration[name] = calibration
        receivers = [existing[i] for i in sorted(moving)] + new
        if name in settings.earlier_domains:
            for client, test in zip(population, _even_parts(scored, domain, len(population), rng), strict=True):
                if len(test):
                    population[client].scored[task] = {**population[client].scored[task], name: test}
            continue
        shares = rng.dirichlet(np.full(len(receivers), settings.concentration))
        if settings.label_skew or settings.partitioner:
            parts = cut_by_class(name, domain, splits[name], len(receivers), settings)
            shards, tests = [part.train for part in parts], [part.scored for part in parts]
        elif settings.epsilon:
            shards, tests = _cut_by_hash(domain.hash_draws(settings.seed, "shards"), splits[name], shares)
        else:
            shards, tests = _cut(name, domain, splits[name], shares, rng)
        for client, rows, test in zip(receivers, shards, tests, strict=True):
            holdings = population[client]
            earlier = holdings.train[task]
            kept = {old: earlier[old] for old in retained(list(earlier), settings.retain)}
            holdings.train[task] = kept | {name: rows}
            if len(test):
                holdings.scored[task] = {**holdings.scored[task], name: np.sort(test)}
    return population


def _old_and_new_receivers(existing: int, settings: Settings) -> tuple[int, int]:
    """How many of the existing clients receive a domain, and how many clients join with it."""
    if not existing:
        return 0, settings.clients
    if count := settings.clients_per_domain:
        return max(0, count - settings.new_clients), min(count, settings.new_clients)
    return math.floor(round(settings.transition * existing, 9)), settings.new_clients


def _even_parts(rows: np.ndarray, domain: Domain, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    if domain.together is None:
        return np.array_split(rows, count)
    return deal_groups(rows, domain.strata, domain.together, np.ones(count), rng, least=0)


def _cut_by_hash(hash_draws: np.ndarray, split: Split, shares: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    owner = np.searchsorted(shares.cumsum()[:-1], hash_draws)
    receivers = range(len(shares))
    shards = [split.train[owner[split.train] == receiver] for receiver in receivers]
    return shards, [split.scored[owner[split.scored] == receiver] for receiver in receivers]


def _cut(
    name: str, domain: Domain, split: Split, shares: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each receiver's training rows, and the rows that it scores."""
    if domain.together is None:
        shards = shard(split.train, domain.strata, shares, rng)
        return shards, np.split(rng.permutation(split.scored), apportion(len(split.scored), shares).cumsum()[:-1])
    shards = deal_groups(split.train, domain.strata, domain.together, shares, rng, least=MINIMUM_SHARD)
    if min(map(len, shards)) < MINIMUM_SHARD:
        groups = len(np.unique(domain.together[split.train]))
        raise TooManyClientsError(
            f"The {groups} training groups of '{name}' cannot go to {len(shares)} clients, since a group stays whole. "
            f"Use --scenario cross-silo, or --set clients={max(1, groups // 2)} --set new-clients=0 --set transition=1"
        )
    return shards, deal_groups(split.scored, domain.strata, domain.together, shares, rng, least=0)


def _require_images_for(receivers: int, name: str, splits: dict[str, Split], settings: Settings) -> None:
    sizes = {other: len(split.train) for other, split in splits.items() if other not in settings.earlier_domains}
    require_enough(name, sizes[name])
    if 0 < receivers <= sizes[name] // MINIMUM_SHARD:
        return
    fitting = max(1, min(*sizes.values(), MINIMUM_SHARD * settings.clients) // MINIMUM_SHARD)
    advice = f"--set clients={fitting} --set new-clients=0 --set transition=1"
    raise TooManyClientsError(
        f"The {sizes[name]} training images of '{name}' cannot go to {receivers} clients: there must be a client, and "
        f"{MINIMUM_SHARD} images for each. Leave the domain out with --domains, or use {advice}"
    )
