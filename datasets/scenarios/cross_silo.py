"""One client per site. In simulation a site is a domain; a real site trains on all its domains together."""

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.scenarios.cross_silo import is_held_out
from fedshift.datasets.partition.clients import Holdings, Partitioner, Rows, Split, one_task, require_enough
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import Domain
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
        clients: dict[str, dict[str, Split]] = {}
        for name, domain in corpus.domains.items():
            splits = self.offer(name, {name: domain})
            client = name
            if not is_held_out(self.settings, name, name):
                require_enough(name, len(splits[name].train))
                client = POOL if self.settings.pooled else name
            clients.setdefault(client, {}).update(splits)
        return {client: one_task(splits) for client, splits in clients.items()}

    def remarks(self, corpus: Corpus) -> list[str]:
        """Sites that each number their own patients share most names. A few shared names are the same patients."""
        groups = [np.unique(domain.groups) for domain in corpus.domains.values() if domain.groups is not None]
        shared = (np.unique(np.concatenate(groups), return_counts=True)[1] > 1).sum() if groups else 0
        if not shared:
            return []
        risk = (
            f"{shared} group name(s) occur at more than one site. Each site splits its own images, so if these "
            "are the same patients, they may be trained on at one site and scored at another."
        )
        if 2 * shared < min(map(len, groups)) and "parted-groups" not in self.settings.allow:
            raise UserError(f"{risk} Keep each patient at one site, or if they differ, use --set allow=parted-groups.")
        return [risk]

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        """With `folds`, a site that is held out is scored on the same fold as it would be otherwise."""
        splitter = Splitter(self.settings)
        splits = {}
        for name, domain in sorted(domains.items()):
            if is_held_out(self.settings, site, name):
                scored = splitter.test_split(name, domain)[1] if self.settings.folds else np.arange(len(domain.labels))
                splits[name] = Split(scored[:0], scored, scored[:0])
            else:
                splits[name] = splitter.split(name, domain)
        return splits

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        order = self.settings.domains
        domains = {agreed: domain for name, domain in domains.items() if (agreed := match_domain(name, order))}
        return domains, one_task(self.offer(site, domains))

    def held(self, client: str, rows: Rows) -> tuple[int, ...]:
        """Methods take these for tasks, and there is only one."""
        return (0,)
