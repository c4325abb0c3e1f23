"""How many workers a simulation gets."""

import pytest

from fedshift.launch.engines import cluster
from tests.support.helpers import configure


@pytest.mark.parametrize(("workers", "threads", "placed"), [("auto", 1, 5), ("auto", 2, 3), (2, 1, 2), (9, 1, 7)])
def test_a_cluster_gets_no_more_workers_than_its_nodes_have_room_for(workers, threads, placed):
    settings = configure(workers=workers, threads=threads).settings
    assert cluster.cluster_pool(settings, 5, [{"CPU": 3}, {"CPU": 4}]).workers == placed
