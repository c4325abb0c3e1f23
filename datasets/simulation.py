"""The data of a simulation: all its images, and the clients that they are dealt to."""

from dataclasses import dataclass
from pathlib import Path

from fedshift.common.config.settings import Settings
from fedshift.common.roster import Roster
from fedshift.datasets.corpus import Corpus, corpus_of
from fedshift.datasets.demo import demo_folder
from fedshift.datasets.population import Holdings
from fedshift.datasets.scenarios import dealer_for
from fedshift.datasets.sources import read_dataset


@dataclass(frozen=True)
class Dealt:
    population: dict[str, Holdings]
    roster: Roster


def load_corpus(settings: Settings) -> Corpus:
    data = Path(settings.data) if settings.data else demo_folder()
    dataset = read_dataset(data, settings, settings.domains, settings.earlier_domains)
    return corpus_of(dataset, settings, dealer_for(settings).target_among)


def deal(corpus: Corpus, settings: Settings) -> Dealt:
    dealer = dealer_for(dealer_for(settings).settled(corpus))
    population = dealer.populate(corpus)
    return Dealt(population, dealer.roster(corpus, population))
