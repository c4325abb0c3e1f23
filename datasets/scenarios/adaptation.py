"""One client per domain. A real site is one domain, however many it holds."""

from collections.abc import Sequence

import numpy as np

from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.datasets.corpus import UNLABELLED, Corpus, Domain
from fedshift.datasets.population import Dealer, Holdings, Split, one_task, require_enough


class AdaptationDealer(Dealer):
    def target_among(self, domains: Sequence[str]) -> str:
        asked = self.settings.target
        if len(domains) < 2:
            raise UserError(
                f"Adaptation needs a target and at least one source, but the only domain is '{domains[0]}'."
            )
        if asked is None:
            if self.settings.dataset == "demo":
                return domains[-1]
            raise UserError(f"Name the target domain with --target. Choose from: {', '.join(domains)}.")
        if (target := match_domain(asked, domains)) is None:
            raise UserError(f"The target '{asked}' is not among the domains. {suggest(asked, domains)}")
        return target

    def populate(self, corpus: Corpus) -> dict[str, Holdings]:
        population = {}
        for name, domain in corpus.domains.items():
            rows = _rows(domain, name == corpus.target)
            require_enough(name, len(rows[0]))
            population[name] = one_task({name: rows})
        return population

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        """It is not yet known who the target is, so each site reports as if it were."""
        return {name: _rows(domain, is_target=True) for name, domain in domains.items()}

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        is_target = site == self.settings.target
        return domains, one_task({name: _rows(domain, is_target) for name, domain in domains.items()})

    def scored_as(self, client: str, domain: str) -> str:
        return client


def _rows(domain: Domain, is_target: bool) -> Split:
    """The rows to train on and to score. A target without a test folder is scored on the images that it adapts to."""
    train = np.flatnonzero(domain.train)
    if not is_target:
        return train, train[:0]
    scored = np.flatnonzero(domain.test) if domain.test.any() else train
    # Paths are sorted by class folder. Order by content, so that not even the order reveals a label.
    train = train[np.argsort(domain.pixels.digests[train], kind="stable")]
    return train, scored if (domain.labels[scored] != UNLABELLED).all() else scored[:0]
