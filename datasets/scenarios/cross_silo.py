"""A simulated domain is one client, unless it is cut into several. A real site trains on all its domains together."""

from dataclasses import replace

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.scenarios.cross_silo import is_held_out
from fedshift.datasets.partition.clients import Holdings, Partitioner, Rows, Split, one_task, require_enough
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.label_skew import cut_by_class
from fedshift.datasets.partition.splitter import Splitter

POOL = "all sites pooled"


class CrossSiloPartitioner(Partitioner):
    def settled(self, corpus: Corpus) -> Settings:
        settings = super().settled(corpus)
        if (asked := settings.hold_out) is None:
            return settings
        if (hold_out := match_domain(asked, corpus.domains)) is None:
            raise UserError(f"There is no domain '{asked}' to hold out. {suggest(asked, corpus.domains)}")
        if len(corpus.domains) < 2:
            raise UserError(f"With '{hold_out}' held out, no domain is left to train on.")
        return settings.model_copy(update={"hold_out": hold_out})

    def populate(self, corpus: Corpus) -> dict[str, Holdings]:
        splits = {name: self.offer(name, {name: domain})[name] for name, domain in corpus.domains.items()}
        has_shared_patients = self._has_shared_patients(corpus)
        if has_shared_patients:
            splits = _without_scored_patients(corpus, splits)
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
        if settings.study or (count := settings.clients_per_domain or 1) == 1:  # A comparison is between whole sites.
            return {name: split}
        parts = cut_by_class(name, domain, split, count, settings)
        return {f"{name}-client-{number:0{len(str(count))}}": part for number, part in enumerate(parts, 1)}

    def remarks(self, corpus: Corpus) -> list[str]:
        if not (shared := _shared_groups(corpus)):
            return []
        if self._has_shared_patients(corpus):
            return [f"{shared} group(s) occur at more than one site. None is trained on where another site scores it."]
        return [
            f"{shared} group name(s) occur at more than one site. Each site splits its own images, so if these "
            "are the same patients, they may be trained on at one site and scored at another."
        ]

    def _has_shared_patients(self, corpus: Corpus) -> bool:
        """Sites that each number their own patients share most names. A few shared names are the same patients."""
        fewest = min(map(len, _groups_by_site(corpus)), default=0)
        return 0 < 2 * _shared_groups(corpus) < fewest and "parted-groups" not in self.settings.allow

    def _folds(self, domains: dict[str, Domain]) -> Rows:
        if not (self.settings.study and self.settings.folds):
            return {}
        splitter = Splitter(self.settings)
        return {name: splitter.folds_of(name, domains[name], self.settings.folds) for name in sorted(domains)}

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        """With `folds`, a site that is held out is scored on the same fold as it would be otherwise."""
        splitter = Splitter(self.settings)
        splits = {}
        for name, domain in sorted(domains.items()):
            if self.settings.study:  # Its sums go by fold, so it holds nothing back.
                rows = np.arange(len(domain.labels))
                splits[name] = Split(rows, rows[:0], rows[:0])
            elif is_held_out(self.settings, site, name):
                scored = splitter.test_split(name, domain)[1] if self.settings.folds else np.arange(len(domain.labels))
                splits[name] = Split(scored[:0], scored, scored[:0])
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


def _groups_by_site(corpus: Corpus) -> list[np.ndarray]:
    return [np.unique(domain.groups) for domain in corpus.domains.values() if domain.groups is not None]


def _shared_groups(corpus: Corpus) -> int:
    groups = _groups_by_site(corpus)
    return int((np.unique(np.concatenate(groups), return_counts=True)[1] > 1).sum()) if groups else 0


def _without_scored_patients(corpus: Corpus, splits: dict[str, Split]) -> dict[str, Split]:
    """Each site's own split stays, so that it is scored on the same images with the others as without them."""
    groups = {name: domain.groups for name, domain in corpus.domains.items() if domain.groups is not None}
    scored = np.concatenate([each[splits[name].scored] for name, each in groups.items()])
    kept = {name: splits[name].train[~np.isin(each[splits[name].train], scored)] for name, each in groups.items()}
    return splits | {name: splits[name]._replace(train=train) for name, train in kept.items()}
