"""The parts of the GPU path that a CPU can exercise."""

import pytest
import torch
from helpers import configure, same

from fedshift.client_app.feeds import Feeds, Prefetching, Resident
from fedshift.launch import cluster
from fedshift.strategies import method_references

CPU, GIB = torch.device("cpu"), 2**30


@pytest.mark.parametrize(("method", "pretrained"), [("reffil", False), ("shot", True)])
def test_resident_and_prefetched_shards_give_the_same_weights(run, monkeypatch, tiny_vit, method, pretrained):
    settings = tiny_vit if pretrained else {"augment": "crop-flip", "batch-size": 3}
    direct = run(method, settings)
    for budget in (0, GIB):
        monkeypatch.setattr(Feeds, "on", lambda device, budget=budget: Feeds(device, budget))
        assert same(direct.weights, run(method, settings).weights)


def test_shards_stay_within_the_budget_and_the_next_batch_is_read_once():
    reads = []

    def read(index):
        reads.append(index.tolist())
        return index.clone()

    feeds = Feeds(CPU, budget=8 * 25)
    first, second = (feeds.feed(key, read, 10) for key in "ab")
    assert isinstance(first, Resident) and feeds.feed("a", read, 10) is first
    feeds.feed("c", read, 10)
    assert feeds.feed("a", read, 10) is first and feeds.feed("b", read, 10) is not second
    large = feeds.feed("d", read, 26)
    assert isinstance(large, Prefetching)
    large.ahead(torch.tensor([20, 3]))
    assert large(torch.tensor([20, 3])).tolist() == [20, 3] and large(torch.tensor([4])).tolist() == [4]
    assert reads.count([20, 3]) == 1


@pytest.mark.parametrize("method", method_references())
def test_every_method_trains_in_mixed_precision(run, method):
    quick = {"generator-steps": 2} if method == "cpga" else {"adversarial-rounds": 1} if method == "fade" else {}
    finished = run(method, {"precision": "bf16", "allow-per-image": True, "domains": "plain,tinted", **quick})
    assert finished.results["dropped_replies"] == 0
    assert all(tensor.dtype != torch.bfloat16 for tensor in finished.weights.values())


def test_mixed_precision_is_off_on_a_cpu_unless_asked_for(run):
    exact = run(settings={"precision": "fp32"}).weights
    assert same(exact, run().weights) and not same(exact, run(settings={"precision": "bf16"}).weights)


@pytest.mark.parametrize(
    ("cards", "workers", "share"),
    [([], 10, 0), ([12], 1, 1), ([48, 48], 6, 0.3333), ([80], 4, 0.25), ([80] * 4, 10, 0.3333)],
)
def test_workers_share_large_cards(monkeypatch, cards, workers, share):
    monkeypatch.setattr(cluster, "cores", lambda: 32)
    monkeypatch.setattr(cluster, "_WORKER_MEMORY", 1)
    pool = cluster.local_pool(configure().settings, 10, [size * GIB for size in cards])
    assert (pool.workers, pool.gpus_each) == (workers, share)
