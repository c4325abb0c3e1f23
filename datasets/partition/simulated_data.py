"""The data of a simulation: all its images, and the clients that they are dealt to."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.protocol.roster import CHANGED_IMAGES, Roster
from fedshift.common.text import listed
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.partition.clients import Holdings
from fedshift.datasets.partition.corpus import Corpus, corpus_of
from fedshift.datasets.reading.dataset import Dataset, read_dataset
from fedshift.datasets.reading.listing import StoredListing
from fedshift.datasets.scenarios import partitioner_for


@dataclass(frozen=True)
class Dealt:
    population: dict[str, Holdings]
    roster: Roster


class SimulatedData:
    """If the run has stored a listing in `listing_file`, these are the images that it names."""

    def __init__(self, settings: Settings, listing_file: Path | None = None) -> None:
        self._settings = settings
        stored = StoredListing.read(listing_file) if listing_file else None
        reopened = stored.reopen(_data_of(settings), settings) if stored else None
        self._read = reopened or read_simulated(settings)
        self.kept = self._read.copy()
        self.corpus = corpus_of(self.kept, settings, partitioner_for(settings).target_among)
        if stored and reopened:
            self.corpus = replace(self.corpus, account=stored.header.account)
        if stored and stored.header.fingerprint != self.corpus.fingerprint():
            raise UserError(listed(CHANGED_IMAGES, stored.differences(self.listing({}))))

    def listing(self, population: dict[str, Holdings]) -> StoredListing:
        settings = self._settings.model_copy(update={"target": self.corpus.target})
        return StoredListing.of(self._read, self.kept, self.corpus, population, settings)


def read_simulated(settings: Settings) -> Dataset:
    return read_dataset(_data_of(settings), settings, settings.domains, settings.earlier_domains)


def _data_of(settings: Settings) -> Path:
    return Path(settings.data) if settings.data else demo_folder()


def deal(corpus: Corpus, settings: Settings) -> Dealt:
    partitioner = partitioner_for(partitioner_for(settings).settled(corpus))
    population = partitioner.populate(corpus)
    return Dealt(population, partitioner.roster(corpus, population))


def roster_of(settings: Settings, listing_file: Path | None = None) -> Roster:
    """Who holds what. Finding that out also decodes the images into the cache."""
    return deal(SimulatedData(settings, listing_file).corpus, settings).roster
