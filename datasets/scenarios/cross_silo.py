"""A simulated domain is one client, unless it is cut into several. A real site trains on all its domains together."""

from dataclasses import replace

import numpy as np

from fedshift.common.names import match_domain
from fedshift.common.scenarios.cross_silo import is_held_out
from fedshift.datasets.partition.clients import Holdings, Rows, Split, one_task, require_enough
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.label_skew import cut_by_class
from fedshift.datasets.partition.splitter import Splitter
from fedshift.datasets.scenarios.supervised import SupervisedPartitioner, without_scored_patients

POOL = "all sites pooled"


class CrossSiloPartitioner(SupervisedPartitioner):
    def populate(self, corpus: Corpus) -> dict[str, Holdings]:
        splits = {name: self.offer(name, {name: domain})[name] for name, domain in corpus.domains.items()}
        has_shared_patients = self._has_shared_patients(corpus)
        if has_shared_patients:
            splits = without_scored_patients(corpus, splits)
        clients: dict[str, dict[str, Split]] = {}
        for name, split in splits.items():
            for client, part in self._clients_of(name, corpus.domains[name], split).items():
                clients.setdefault(client, {})[name] = part
        folds = self._folds(corpus.domains) if has_shared_patients else {}
        return {
            client: replace(one_task(own), folds=folds or self._folds({name: corpus.domains[name] for name in own}))
            for client, own in clients.items()
        }

    def _clients_of(self, name: str, domain: Domain, split: Split) -> dict[str, Split]:
        settings = self.settings
        if is_held_out(settings, name, name):
            return {name: split}
        require_enough(name, len(split.train))
        if settings.pooled:
            return {POOL: split}
        if settings.study:  # A comparison is between whole sites.
            return {name: split}
        if (count := settings.clients_per_domain or 1) == 1:
            return self._named_clients(name, domain, split)
        parts = cut_by_class(name, domain, split, count, settings)
        return {f"{name}-client-{number:0{len(str(count))}}": part for number, part in enumerate(parts, 1)}

    def remarks(self, corpus: Corpus) -> list[str]:
        return self._remarks_on_patients(corpus)

    def _folds(self, domains: dict[str, Domain]) -> Rows:
        if not (self.settings.study and self.settings.folds):
            return {}
        splitter = Splitter(self.settings)
        return {name: splitter.folds_of(name, domains[name], self.settings.folds) for name in sorted(domains)}

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        splitter = Splitter(self.settings)
        splits = {}
        for name, domain in sorted(domains.items()):
            if self.settings.study:  # Its sums go by fold, so it holds nothing back.
                rows = np.arange(len(domain.labels))
                splits[name] = Split(rows, rows[:0], rows[:0])
            elif is_held_out(self.settings, site, name):
                splits[name] = self._unseen(name, domain, splitter)
            else:
                splits[name] = splitter.split(name, domain)
        return splits

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        order = self.settings.domains
        domains = {agreed: domain for name, domain in domains.items() if (agreed := match_domain(name, order))}
        return domains, replace(one_task(self.offer(site, domains)), folds=self._folds(domains))

    def held(self, client: str, rows: Rows) -> tuple[int, ...]:
        """Methods take these for tasks, and there is only one."""
        return (0,)
