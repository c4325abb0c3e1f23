"""Which of three busy workers is suspended on two cores."""

from contextlib import ExitStack

import pytest

from fedshift.launch.engines import cluster, sharing
from fedshift.launch.engines.sharing import Sharing, Work
from tests.support.helpers import configure


class Worker:
    loaded = 0
    is_suspended = False

    def suspend(self):
        self.is_suspended = True

    def resume(self):
        self.is_suspended = False


class Stage:
    """Three workers with 100, 60 and 80 images, on work that is known to go through its images twice."""

    def __init__(self):
        self.sharing = Sharing(2)
        with self.sharing.doing(earlier := Worker(), Work("train", 10, 0)):
            earlier.loaded = 20
        self.workers = [Worker() for _ in range(3)]
        self.jobs = [ExitStack() for _ in range(3)]
        for place, images in enumerate((100, 60, 80)):
            self.jobs[place].enter_context(self.sharing.doing(self.workers[place], Work("train", images, place)))

    def suspended(self):
        self.sharing.balance()
        return [place for place, worker in enumerate(self.workers) if worker.is_suspended]


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.setattr(sharing, "_STALL", 1e9)
    return Stage()


def test_the_worker_with_the_fewest_images_to_go_waits(stage):
    assert stage.suspended() == [1]
    stage.workers[0].loaded = 70
    assert stage.suspended() == [1]  # 130, 120 and 160 to go
    stage.workers[0].loaded = 90
    assert stage.suspended() == [0]


def test_the_middle_one_waits_while_more_messages_are_to_come(stage):
    stage.sharing.more_to_come = True
    assert stage.suspended() == [2]  # 200, 120 and 160 to go
    stage.workers[0].loaded = 50
    assert stage.suspended() == [0]


def test_the_newest_waits_in_work_of_an_unknown_length(stage):
    stage.jobs[0].close()
    with stage.sharing.doing(stage.workers[0], Work("score", 1000, 3)):
        assert stage.suspended() == [0]


@pytest.mark.parametrize("sizes", [(459, 223, 216, 142, 64), (343, 178, 145, 142, 64), (100, 100, 100)])
def test_no_core_is_idle_before_the_stage_ends(stage, sizes):
    for job in stage.jobs:
        job.close()
    with stage.sharing.doing(earlier := Worker(), Work("train", 10, 0)):
        earlier.loaded = 10
    waiting, busy, ticks = list(enumerate(sizes)), {}, 0
    while waiting or busy:
        while waiting and len(busy) < 3:
            (place, size), worker, job = waiting.pop(0), Worker(), ExitStack()
            stage.sharing.more_to_come = bool(waiting)
            job.enter_context(stage.sharing.doing(worker, Work("train", size, place)))
            busy[worker] = size, job
        stage.sharing.balance()
        ticks += 1
        for worker in [worker for worker in busy if not worker.is_suspended]:
            worker.loaded += 1
            if worker.loaded == busy[worker][0]:
                busy.pop(worker)[1].close()
    assert ticks == sum(sizes) / 2


@pytest.mark.parametrize("ended", range(3))
def test_none_waits_once_there_is_a_core_for_each(stage, ended):
    stage.jobs[ended].close()
    assert stage.suspended() == []


def test_none_waits_while_the_others_make_no_progress(stage, monkeypatch):
    """They may need a lock that it holds."""
    monkeypatch.setattr(sharing, "_STALL", -1)
    assert stage.suspended() == []


@pytest.mark.parametrize(
    ("workers", "busy", "gpus", "has_a_spare"),
    [("auto", 5, [], True), ("auto", 2, [], False), (2, 5, [], False), ("auto", 5, [2**35], False)],
)
def test_only_an_automatic_pool_of_cpus_with_clients_to_spare_has_a_spare(
    monkeypatch, workers, busy, gpus, has_a_spare
):
    monkeypatch.setattr(cluster, "cores", lambda: 2)
    monkeypatch.setattr(cluster, "_WORKER_MEMORY", 1)
    assert cluster.local_pool(configure(workers=workers).settings, busy, gpus).has_a_spare == has_a_spare
