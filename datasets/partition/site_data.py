"""The images of one real site: what it reports about them, and which of them it uses in each task."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedshift.common.config.reading import Reading
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.names import agree, match_domain
from fedshift.common.protocol.site_messages import DomainReport
from fedshift.datasets.audit.non_samples import refuse_masks
from fedshift.datasets.images.frames import file_and_frame
from fedshift.datasets.partition.clients import Holdings, Rows
from fedshift.datasets.partition.corpus import Corpus, decode_domains, is_by_image, with_copies, with_ranks
from fedshift.datasets.partition.domain import UNLABELLED
from fedshift.datasets.patients.whole_groups import require_whole_groups
from fedshift.datasets.reading.dataset import Dataset, read_dataset
from fedshift.datasets.reading.listing import StoredListing
from fedshift.datasets.scenarios import partitioner_for


class SiteData:
    """If the site has a `stored` listing of the run, these are the images that it names. `check` may refuse them."""

    def __init__(
        self,
        name: str,
        data: Path,
        picked: tuple[str, ...],
        settings: Settings,
        stored: StoredListing | None,
        check: Callable[[Dataset], None],
    ) -> None:
        self.name, self.settings = name, settings
        read = stored.reopen(data, settings) if stored else None
        if read is None or picked not in ((), tuple(read.domains)):
            read = list_site(name, data, picked, settings)
        check(read)
        self._read = read
        self.dataset = dataset = self._read.copy()
        agreement = agree(dataset.labels, fixed=settings.classes)
        ids = {name: agreement.classes.index(common) for name, common in agreement.spellings.items()}
        self.classes = agreement.classes
        domains, self.skipped = decode_domains(dataset, ids, settings, settings)
        self.domains = with_copies(domains, dataset, settings)
        self.paths = {domain: [item.path for item in items] for domain, items in dataset.domains.items()}

    def salt_the_hash_splits(self, salt: str) -> None:
        self.domains = {name: replace(domain, salt=salt) for name, domain in self.domains.items()}

    def fingerprint(self) -> str:
        corpus = Corpus(self.domains, self.classes, None)
        return hashlib.sha256(ascii((list(self.domains), corpus.fingerprint())).encode()).hexdigest()[:32]

    def listing(self, settings: Settings, holdings: Holdings) -> StoredListing:
        """`holdings` name the domains as the run does, and the listing as the site does."""

        def renamed(rows: Rows) -> Rows:
            return {match_domain(name, self.domains) or name: part for name, part in rows.items()}

        own = Holdings([*map(renamed, holdings.train)], [*map(renamed, holdings.scored)], renamed(holdings.calibration))
        corpus = Corpus(self.domains, self.classes, None)
        return StoredListing.of(self._read, self.dataset, corpus, {self.name: own}, settings)

    def report(self, least_patients: int) -> dict[str, DomainReport]:
        """Images to score or to calibrate on count only if they are of that many patients."""
        reports = {}
        for name, split in partitioner_for(self.settings).offer(self.name, self.domains).items():
            domain = self.domains[name]
            scored, calibration = (
                len(rows) if len(np.unique(domain.group_of(rows))) >= least_patients else 0
                for rows in (split.scored, split.calibration)
            )
            reports[name] = DomainReport(
                classes=tuple(self.classes[label] for label in np.unique(domain.labels) if label != UNLABELLED),
                labelled=bool((domain.labels != UNLABELLED).all()),
                train=len(split.train),
                scored=scored,
                calibration=calibration,
                keeps_scores=scored < len(split.scored),
                spared=len(np.intersect1d(split.train, split.calibration)),
                has_groups=domain.groups is not None,
                by_image=is_by_image(domain, self.settings),
                cut=None if domain.test.any() else domain.fingerprint(),
            )
        return reports

    def join(self, classes: tuple[str, ...], settings: Settings) -> tuple[Corpus, Holdings]:
        """The images under the run's class ids."""
        spellings = agree({"": self.classes}, fixed=classes).spellings
        places = [classes.index(spellings[name]) if name in spellings else UNLABELLED for name in self.classes]
        ids = np.array([*places, UNLABELLED])  # UNLABELLED is −1, so it picks the last entry.
        domains = {name: replace(domain, labels=ids[domain.labels]) for name, domain in self.domains.items()}
        domains, holdings = partitioner_for(settings).enrol(self.name, with_ranks(domains, classes, settings))
        return Corpus(domains, classes, settings.target), holdings


def list_site(name: str, data: Path, picked: tuple[str, ...], reading: Reading) -> Dataset:
    """Data that names no domain is one, with the site's name."""
    dataset = read_dataset(data, reading, picked, name=name)
    dataset.require_every_class()
    refuse_masks(dataset.domains, reading)
    require_whole_groups(dataset.domains, reading)
    if data.is_file() and not any(
        Path(file_and_frame(item.path)[0]).exists() for items in dataset.domains.values() for item in items
    ):
        raise UserError(
            f"None of the images that {data} lists is there. A container sees only what is mounted: set FEDSHIFT_DATA "
            'to the folder that holds the manifest and the images, and manifest = "<its file name>" in site.toml.'
        )
    return dataset


def describe_site(dataset: Dataset) -> list[str]:
    """For the site's administrator: how the files were read, and every name from them that the server will get."""
    agreement = agree(dataset.labels)
    lines = [dataset.describe(agreement.classes), dataset.passed_over.describe()]
    lines += [f"Warning: {note}" for note in (*agreement.notes, *dataset.notes)]
    lines.append("These names will be sent to the server, and no others:")
    for domain, labels in dataset.labels.items():
        classes = ", ".join(sorted({agreement.spellings[label] for label in labels}))
        lines.append(f"  the domain {domain}, " + (f"with the classes {classes}" if classes else "without classes"))
    return [line for line in lines if line]
