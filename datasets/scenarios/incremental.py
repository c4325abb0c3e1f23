"""Each domain is cut into shards when it arrives, by the protocol of arXiv:2405.13900."""

import math

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.names import match_domain
from fedshift.common.sites import retained, trained_on
from fedshift.common.training.seeds import generator
from fedshift.datasets.corpus import Corpus, Domain
from fedshift.datasets.partition import split
from fedshift.datasets.population import Dealer, Holdings, Rows, Split, TooManyClientsError, require_enough
from fedshift.datasets.splits import MINIMUM_SHARD, apportion, shard


class IncrementalDealer(Dealer):
    def populate(self, corpus: Corpus) -> dict[str, Holdings]:
        return _draw_clients(corpus, self.settings)

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        return {name: split(name, domain, self.settings) for name, domain in domains.items()}

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        settings, order = self.settings, self.settings.domains
        domains = {agreed: domain for name, domain in domains.items() if (agreed := match_domain(name, order))}
        rows = self.offer(site, domains)
        new = {name for name in domains if name not in settings.earlier_domains and len(rows[name][0])}
        train = [{name: rows[name][0] for name in names} for names in trained_on(order, new, settings.retain)]
        tested = [name for name in order if name in rows and len(rows[name][1])]
        scored = [{name: rows[name][1] for name in tested if name in order[: task + 1]} for task in range(len(order))]
        return domains, Holdings(train, scored)

    def arrived(self, rows: Rows, task: int) -> Rows:
        return {name: part for name, part in rows.items() if name == self.settings.domains[task]}


def _draw_clients(corpus: Corpus, settings: Settings) -> dict[str, Holdings]:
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
    require_enough(name, sizes[name])
    if 0 < receivers <= sizes[name] // MINIMUM_SHARD:
        return
    fitting = max(1, min(*sizes.values(), MINIMUM_SHARD * settings.clients) // MINIMUM_SHARD)
    advice = f"--set clients={fitting} --set new-clients=0 --set transition=1"
    raise TooManyClientsError(
        f"The {sizes[name]} training images of '{name}' cannot go to {receivers} clients: there must be a client, and "
        f"{MINIMUM_SHARD} images for each. Leave the domain out with --domains, or use {advice}"
    )
