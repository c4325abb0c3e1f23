"""Each scenario's way of giving images to clients.

May import: common, datasets.partition.
"""

from fedshift.common.config.settings import Settings
from fedshift.datasets.partition.clients import Partitioner
from fedshift.datasets.scenarios.adaptation import AdaptationPartitioner
from fedshift.datasets.scenarios.cross_silo import CrossSiloPartitioner
from fedshift.datasets.scenarios.incremental import IncrementalPartitioner

_DEALERS: dict[str | None, type[Partitioner]] = {
    "incremental": IncrementalPartitioner,
    "adaptation": AdaptationPartitioner,
    "cross-silo": CrossSiloPartitioner,
}


def partitioner_for(settings: Settings) -> Partitioner:
    return _DEALERS[settings.scenario](settings)
