"""The images of one real site: what it reports about them, and which of them it uses in each task."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedshift.common.config.settings import Scenario, Settings
from fedshift.common.errors import UserError
from fedshift.common.names import agree, match_domain
from fedshift.common.sites import DomainReport, trained_on
from fedshift.datasets.corpus import UNLABELLED, Corpus, decode_domains
from fedshift.datasets.folders import domain_items
from fedshift.datasets.items import Item, entries
from fedshift.datasets.population import Holdings, adaptation_rows, split
from fedshift.datasets.sources import list_domains


class SiteData:
    def __init__(self, name: str, data: Path, picked: tuple[str, ...], settings: Settings, scenario: Scenario) -> None:
        self.name, self.settings, self.scenario = name, settings, scenario
        listed = list_site(name, data, picked, settings.split_lists)
        held = {domain: {item.label for item in items if item.label} for domain, items in listed.items()}
        agreement = agree(held, fixed=settings.classes)
        ids = {name: agreement.classes.index(common) for name, common in agreement.spellings.items()}
        self.classes = agreement.classes
        self.domains, self.skipped = decode_domains(listed, ids, settings)
        self.paths = {domain: [item.path for item in items] for domain, items in listed.items()}

    def fingerprint(self) -> str:
        corpus = Corpus(self.domains, self.classes, None)
        return hashlib.sha256(ascii((list(self.domains), corpus.fingerprint())).encode()).hexdigest()[:32]

    def report(self) -> dict[str, DomainReport]:
        reports = {}
        for name, domain in self.domains.items():
            adapts = self.scenario == "adaptation"
            train, scored = adaptation_rows(domain, is_target=True) if adapts else split(name, domain, self.settings)
            reports[name] = DomainReport(
                classes=tuple(self.classes[label] for label in np.unique(domain.labels) if label != UNLABELLED),
                labelled=bool((domain.labels != UNLABELLED).all()),
                train=len(train),
                scored=len(scored),
                cut=None if domain.test.any() else domain.fingerprint(),
            )
        return reports

    def join(self, classes: tuple[str, ...], settings: Settings) -> tuple[Corpus, Holdings]:
        """The images under the run's class ids and, in an incremental run, under its names for the domains."""
        spellings = agree({"": self.classes}, fixed=classes).spellings
        ids = np.array(
            [
                *(classes.index(spellings[name]) if name in spellings else UNLABELLED for name in self.classes),
                UNLABELLED,
            ]
        )
        domains = {name: replace(domain, labels=ids[domain.labels]) for name, domain in self.domains.items()}
        if self.scenario == "adaptation":
            rows = {name: adaptation_rows(domain, self.name == settings.target) for name, domain in domains.items()}
            scored = {name: pair[1] for name, pair in rows.items() if len(pair[1])}
            holdings = Holdings([{name: pair[0] for name, pair in rows.items()}], [scored])
            return Corpus(domains, classes, settings.target), holdings

        order = settings.domains
        domains = {agreed: domain for name, domain in domains.items() if (agreed := match_domain(name, order))}
        rows = {name: split(name, domain, settings) for name, domain in domains.items()}
        new = {name for name in domains if name not in settings.earlier_domains and len(rows[name][0])}
        train = [{name: rows[name][0] for name in names} for names in trained_on(order, new, settings.retain)]
        seen = [
            [name for name in order[: task + 1] if name in rows and len(rows[name][1])] for task in range(len(order))
        ]
        return Corpus(domains, classes, None), Holdings(train, [{n: rows[n][1] for n in names} for names in seen])


def list_site(name: str, data: Path, picked: tuple[str, ...], split_lists: bool = True) -> dict[str, list[Item]]:
    """A folder of classes, or of unlabelled images, is one domain with the site's name."""
    if data.is_dir() and not picked and not entries(data)[0] and (flat := domain_items(data)):
        return {name: flat}
    listed = list_domains(data, picked, split_lists=split_lists)
    if (
        data.is_dir()
        and not picked
        and len(listed) > 1
        and not any(i.label for items in listed.values() for i in items)
    ):
        return {name: domain_items(data)}
    if data.is_file() and not any(Path(item.path).exists() for items in listed.values() for item in items):
        raise UserError(
            f"None of the images that {data} lists is there. A container sees only what is mounted: set FEDSHIFT_DATA "
            'to the folder that holds the manifest and the images, and manifest = "<its file name>" in site.toml.'
        )
    return {domain or name: items for domain, items in listed.items()}  # At the root, no folder names a Parquet file.
