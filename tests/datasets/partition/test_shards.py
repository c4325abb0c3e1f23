"""The incremental protocol: splits, client groups, sampling and the reported figures."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedshift.common.errors import UserError
from fedshift.common.results.results_file import TaskAccuracy
from fedshift.common.scenarios.incremental import incremental_figures
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.splits import hold_out, shard
from fedshift.datasets.scenarios import partitioner_for
from tests.support.helpers import configure

class_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=6)


def population(size=200, **settings):
    labels = np.arange(size) % 5
    corpus = Corpus({name: Domain(None, labels, *np.zeros((2, size), bool)) for name in "abcd"}, tuple("01234"), None)
    return partitioner_for(configure(clients=10, **settings).settings).populate(corpus)


def rows(clients, kind, task, domain):
    parts = [getattr(client, kind)[task].get(domain, []) for client in clients.values()]
    return sorted(int(row) for part in parts for row in part)


@given(class_sizes, st.integers(1, 9), st.integers(0, 99))
def test_hold_out_is_stratified_and_rounds_up(sizes, tenths, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    kept, held = hold_out(np.arange(len(labels)), labels, tenths / 10, np.random.default_rng(seed))
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(held) == math.ceil(Fraction(tenths, 10) * len(labels))
    for label, size in enumerate(sizes):
        assert abs((labels[held] == label).sum() - size * len(held) / len(labels)) < 1


@given(class_sizes, st.integers(1, 12), st.integers(0, 99))
def test_shards_are_disjoint_complete_and_never_tiny(sizes, clients, seed):
    labels, rng = np.repeat(np.arange(len(sizes) + 1), [*sizes, 2 * clients]), np.random.default_rng(seed)
    shards = shard(np.arange(len(labels)), labels, rng.dirichlet(np.full(clients, 0.3)), rng)
    assert sorted(np.concatenate(shards)) == list(range(len(labels)))
    assert min(map(len, shards)) >= 2


def test_every_class_is_cut_by_the_same_shares():
    labels = np.repeat([0, 1], [103, 13])
    shards = shard(np.arange(116), labels, np.array([0.7, 0.3, 0.0]), np.random.default_rng(0))
    assert [np.bincount(labels[part]).tolist() for part in shards] == [[71, 8], [31, 4], [1, 1]]


@pytest.mark.parametrize("retain", ["previous", "none", "all"])
def test_old_in_between_and_new_clients(retain):
    clients = population(retain=retain, new_clients=1)
    for task, domain in list(enumerate("abcd"))[1:]:
        pairs = [(list(c.train[task - 1]), list(c.train[task])) for c in clients.values() if c.train[task]]
        assert len(pairs) == 10 + task
        assert [now for before, now in pairs if not before] == [[domain]]
        assert all(now == before for before, now in pairs if domain not in now)
        moved = [(before, now) for before, now in pairs if before and domain in now]
        assert len(moved) == {1: 8, 2: 8, 3: 9}[task]
        for before, now in moved:
            assert now == {"previous": before[-1:], "none": [], "all": before}[retain] + [domain]


def test_every_held_out_image_of_a_seen_domain_is_scored_once():
    clients = population(retain="none")
    for task, domain in enumerate("abcd"):
        assert sorted(rows(clients, "train", task, domain) + rows(clients, "scored", 3, domain)) == list(range(200))
        assert len(rows(clients, "scored", task, domain)) == 40
    assert rows(clients, "scored", 2, "d") == []


def test_validation_never_touches_the_test_images_of_any_seed():
    test = set(rows(population(seed=1), "scored", 0, "a"))
    tuning = population(seed=0, validation=0.25)
    train, validation = set(rows(tuning, "train", 0, "a")), set(rows(tuning, "scored", 0, "a"))
    assert (len(train), len(validation), len(train | validation | test)) == (120, 40, 200)


@pytest.mark.parametrize("settings", [{"size": 20}, {"transition": 0, "new_clients": 0}])
def test_an_impossible_split_is_refused(settings):
    with pytest.raises(UserError, match="cannot go to"):
        population(**settings)


def test_figures_by_hand():
    steps = [
        {"domain": "a", "pooled_accuracy": 80, "per_domain": {"a": 80}},
        {"domain": "b", "pooled_accuracy": 70, "per_domain": {"a": 90, "b": 50}},
        {"domain": "c", "pooled_accuracy": 30, "per_domain": {"a": 60, "b": 40, "c": 10}},
    ]
    assert incremental_figures([TaskAccuracy(**step) for step in steps]) == {
        "avg": 60,
        "last": 30,
        "forgetting": (30 + 10) / 2,
    }


def test_sampling_draws_from_the_clients_present(run):
    finished = run(settings={"clients-per-round": 2, "rounds": 4})
    sampled = [(row["task"], row["stages"][0]["clients"]) for row in finished.metrics]
    assert all(len(set(names)) == 2 and int(max(names)[-4:]) < 2 + task for task, names in sampled)
    assert len({tuple(names) for _, names in sampled}) > 3
    for step in finished.results["steps"]:
        pooled = sum(step["per_domain"][name] * count for name, count in step["images"].items())
        assert step["pooled_accuracy"] == pytest.approx(pooled / sum(step["images"].values()))
        assert step["mean_accuracy"] == pytest.approx(np.mean(list(step["per_domain"].values())))
    assert finished.results["steps"][-1]["images"] == {"plain": 5, "slanted": 5, "tinted": 5}


def test_paper_preset_completes_a_round_on_office_caltech10(real_data, tmp_path):
    from fedshift.common.config.resolve import Job
    from fedshift.launch.execute import run_inline
    from fedshift.server_app.reporting.observer import Observer

    shorter = {"rounds": 1, "local_epochs": 1, "steps_per_epoch": 1, "domains": "dslr,webcam"}
    config = configure(
        dataset="office-caltech10", data=str(real_data / "office-caltech10.tar.gz"), preset="paper", **shorter
    )
    results = run_inline(Job(config, tmp_path / "run", False), Observer())
    assert results["status"] == "completed"
    assert results["steps"][-1]["images"] == {"dslr": 32, "webcam": 59}
