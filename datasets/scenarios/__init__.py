"""Each scenario's side of the data."""

from fedshift.common.config.settings import Settings
from fedshift.datasets.partition.clients import Dealer
from fedshift.datasets.scenarios.adaptation import AdaptationDealer
from fedshift.datasets.scenarios.cross_silo import CrossSiloDealer
from fedshift.datasets.scenarios.incremental import IncrementalDealer

_DEALERS: dict[str | None, type[Dealer]] = {
    "incremental": IncrementalDealer,
    "adaptation": AdaptationDealer,
    "cross-silo": CrossSiloDealer,
}


def dealer_for(settings: Settings) -> Dealer:
    return _DEALERS[settings.scenario](settings)
