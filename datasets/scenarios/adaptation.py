"""One client per domain. A real site is one domain, however many it holds."""

from collections.abc import Sequence

import numpy as np

from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.datasets.partition.clients import Holdings, Partitioner, Split, one_task, require_enough
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import UNLABELLED, Domain
from fedshift.datasets.partition.splitter import Splitter


class AdaptationPartitioner(Partitioner):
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
            splits = self._splits({name: domain}, is_target=name == corpus.target)
            require_enough(name, len(splits[name].train))
            population[name] = one_task(splits)
        return population

    def offer(self, site: str, domains: dict[str, Domain]) -> dict[str, Split]:
        """It is not yet known who the target is, so a site reports as if it were, with what a source would spare."""
        labelled = {name: domain for name, domain in domains.items() if (domain.labels != UNLABELLED).all()}
        splits = self._splits(domains, is_target=True)
        for name, split in self._splits(labelled, is_target=False).items():
            splits[name] = splits[name]._replace(calibration=split.calibration)
        return splits

    def enrol(self, site: str, domains: dict[str, Domain]) -> tuple[dict[str, Domain], Holdings]:
        return domains, one_task(self._splits(domains, is_target=site == self.settings.target))

    def scored_as(self, client: str, domain: str) -> str:
        return client

    def _splits(self, domains: dict[str, Domain], is_target: bool) -> dict[str, Split]:
        if is_target:
            return {name: _of_the_target(domain) for name, domain in domains.items()}
        splitter = Splitter(self.settings)
        splits = {}
        for name, domain in domains.items():
            train = np.flatnonzero(domain.train)
            own = np.flatnonzero(domain.validation)
            train, calibration = splitter.calibration_split(name, domain, train, own)
            splits[name] = Split(train, train[:0], calibration)
        return splits


def _of_the_target(domain: Domain) -> Split:
    """A target without a test folder is scored on the images that it adapts to."""
    train = np.flatnonzero(domain.train)
    scored = np.flatnonzero(domain.test) if domain.test.any() else train
    # Paths are sorted by class folder. Order by content, so that not even the order reveals a label.
    train = train[np.argsort(domain.pixels.digests[train], kind="stable")]
    return Split(train, scored if (domain.labels[scored] != UNLABELLED).all() else scored[:0], train[:0])
