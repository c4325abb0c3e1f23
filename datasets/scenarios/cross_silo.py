"""One client per site. In simulation a site is a domain; a real site trains on all its domains together."""

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.scenarios.cross_silo import is_held_out
from fedshift.datasets.corpus import Corpus, Domain
from fedshift.datasets.partition import split
from fedshift.datasets.population import Dealer, Holdings, Rows, Split, one_task, require_enough


class CrossSiloDealer(Dealer):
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
        population = {}
        for name, domain in corpus.domains.items():
            rows = self.offer(name, {name: domain})
            if not is_held_out(self.settings, name, name):
                require_enough(name, len(rows[name][0]))
            population[name] = one_task(rows)
        return population

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        splits = {}
        for name, domain in domains.items():
            everything = np.arange(len(domain.labels))
            is_unseen = is_held_out(self.settings, site, name)
            splits[name] = (everything[:0], everything) if is_unseen else split(name, domain, self.settings)
        return splits

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        order = self.settings.domains
        domains = {agreed: domain for name, domain in domains.items() if (agreed := match_domain(name, order))}
        return domains, one_task(self.offer(site, domains))

    def held(self, client: str, rows: Rows) -> tuple[int, ...]:
        """Methods take these for tasks, and there is only one."""
        return (0,)
