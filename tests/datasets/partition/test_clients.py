"""Clients apart from domains: label skew, Flower Datasets' partitioners, and a manifest's column of clients."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import ks_2samp

from fedshift.common.errors import UserError
from fedshift.datasets.partition.clients import Split
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.flower_datasets import parse_call
from fedshift.datasets.partition.label_skew import cut_by_class
from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from tests.support.helpers import configure, short_settings
from tests.support.inputs import put
from tests.support.programs import missing

CLASSES = 5
SETTINGS = configure(method="fedavg").settings


@pytest.fixture
def flower_datasets():
    try:
        from flwr_datasets import partitioner
    except ImportError:
        missing("Flower Datasets")
    return partitioner


def made_up(per_class=400, per_patient=1):
    """A domain whose last fifth is for testing."""
    rows = np.arange(CLASSES * per_class)
    patients = rows // per_patient
    test = rows >= 0.8 * len(rows)
    pixels = SimpleNamespace(digests=rows.astype(np.uint64))
    domain = Domain(pixels, patients % CLASSES, test, test & False, patients if per_patient > 1 else None)
    return domain, Split(rows[~test], rows[test], rows[:0])


def cut(domain, split, clients, **settings):
    return cut_by_class("north", domain, split, clients, SETTINGS.model_copy(update=settings))


def counts(domain, parts):
    return np.array([np.bincount(domain.labels[rows], minlength=CLASSES) for rows in parts])


@pytest.mark.parametrize("more", [{}, {"epsilon": 1.0}])
@pytest.mark.parametrize("per_patient", [1, 4])
def test_every_image_and_patient_is_at_one_client(per_patient, more):
    domain, split = made_up(per_patient=per_patient)
    parts = cut(domain, split, 6, label_skew=0.3, **more)
    for side in ("train", "scored"):
        shards = [getattr(part, side) for part in parts]
        assert sorted(np.concatenate(shards)) == list(getattr(split, side))
        assert sum(len(set(rows // per_patient)) for rows in shards) == len(getattr(split, side)) // per_patient
    assert counts(domain, [part.train for part in parts]).max(0).mean() > 320 / 3  # An even cut gives 320 / 6.


@pytest.mark.parametrize("per_patient", [1, 4])
def test_a_clients_test_images_follow_its_own_classes(per_patient):
    domain, split = made_up(per_patient=per_patient)
    parts = cut(domain, split, 6, label_skew=0.2)
    train, test = counts(domain, [part.train for part in parts]), counts(domain, [part.scored for part in parts])
    assert np.abs(test - train / 4).max() <= per_patient
    assert not test[train == 0].any()


def test_without_skew_the_clients_are_alike_and_with_much_none_is_empty():
    domain, split = made_up()
    assert (counts(domain, [part.train for part in cut(domain, split, 4)]) == 80).all()
    assert min(len(part.train) for part in cut(domain, split, 30, label_skew=0.001)) == 2
    with pytest.raises(UserError, match="1600 training images of 'north' cannot go to 801 clients"):
        cut(domain, split, 801)


def test_under_an_epsilon_no_image_moves_another():
    domain, split = made_up()
    whole = cut(domain, split, 4, label_skew=0.5, epsilon=1.0)
    fewer = cut(domain, split._replace(train=split.train[1:]), 4, label_skew=0.5, epsilon=1.0)
    assert [set(part.train) - {0} for part in whole] == [set(part.train) for part in fewer]


@pytest.mark.parametrize("alpha", [0.3, 3.0])
def test_the_skew_is_distributed_as_in_flower_datasets(flower_datasets, alpha):
    from datasets import Dataset

    domain, split = made_up()
    table = Dataset.from_dict({"label": domain.labels[split.train]})

    def theirs(seed):
        partitioner = flower_datasets.DirichletPartitioner(4, "label", alpha, min_partition_size=2, seed=seed)
        partitioner.dataset = table
        return np.bincount(partitioner.load_partition(0).with_format("numpy")[:]["label"], minlength=CLASSES)

    def ours(seed, alpha):
        return counts(domain, [cut(domain, split, 4, label_skew=alpha, seed=seed)[0].train])[0]

    def p_values(first, second):
        """Of one client's count of each class, its size, and the share of its commonest class."""
        figures = (np.ravel, lambda each: each.sum(1), lambda each: each.max(1) / each.sum(1))
        return [ks_2samp(figure(first), figure(second)).pvalue for figure in figures]

    expected = np.array([theirs(seed) for seed in range(300)])
    assert min(p_values(expected, np.array([ours(seed, alpha) for seed in range(300)]))) > 0.01
    assert min(p_values(expected, np.array([ours(seed, 2 * alpha) for seed in range(300)]))) < 0.001


@pytest.mark.parametrize("per_patient", [1, 4])
def test_a_partitioner_of_flower_datasets_cuts_the_domain(flower_datasets, per_patient):
    domain, split = made_up(per_patient=per_patient)
    call = "PathologicalPartitioner(num_classes_per_partition=2, class_assignment_mode='deterministic')"
    parts = cut(domain, split, 5, partitioner=call)
    train, test = counts(domain, [part.train for part in parts]), counts(domain, [part.scored for part in parts])
    assert (train > 0).sum(1).tolist() == [2] * 5
    assert ((test > 0) == (train > 0)).all()
    assert sum(len(set(part.train // per_patient)) for part in parts) == 1600 // per_patient
    again = cut(domain, split, 5, partitioner=call)
    assert [list(part.train) for part in again] == [list(part.train) for part in parts]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("DirichletPartitoner(alpha=1)", "DirichletPartitioner"),
        ("DirichletPartitioner", "cannot cut 'north'.*alpha"),
        ("DirichletPartitioner(alpha=1.0, seed=None)", "Leave seed out"),
        ("SizePartitioner(partition_sizes=[800, 800])", "into 2 parts, but it goes to 3 clients"),
        ("SizePartitioner(partition_sizes=[1, 799, 800])", "fewer than 2 training images"),
    ],
)
def test_a_partitioner_that_does_not_fit_is_refused(flower_datasets, call, error):
    with pytest.raises(UserError, match=error):
        cut(*made_up(), 3, partitioner=call)


@pytest.mark.parametrize("call", ["Iid(alpha=len('a'))", "os.getcwd()", "Iid(3)", "Iid(**{})", "Iid(", ""])
def test_a_partitioners_arguments_are_only_literals(call):
    with pytest.raises(UserError, match="is not of the form"):
        parse_call(call)


def dealt(method, **settings):
    settings = configure(**short_settings(method, settings)).settings
    return deal(SimulatedData(settings).corpus, settings)


def test_each_incremental_domain_goes_to_that_many_clients():
    members = dealt("finetune", **{"clients-per-domain": 5, "label-skew": 0.5}).roster.members
    assert [sum(bool(member.arrived[task]) for member in members) for task in range(4)] == [5] * 4
    assert len(members) == 5 + 3  # One joins with each later task.


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"label-skew": 1}, "Set clients-per-domain too"),
        ({"clients-per-domain": 2, "label-skew": 1, "partitioner": "IidPartitioner"}, "Leave one out"),
        ({"clients-per-domain": 2, "engine": "deployment"}, "A real site is one client"),
    ],
)
def test_settings_that_cannot_cut_are_refused(settings, error):
    with pytest.raises(UserError, match=error):
        configure(method="fedavg", **settings)


@pytest.mark.runs
def test_a_cross_silo_run_samples_its_clients_and_scores_every_test_image(run):
    settings = {"domains": "plain,tinted", "clients-per-domain": 3, "label-skew": 0.3}
    assert len(run("fedbn", settings | {"rounds": 1}).metrics[0]["stages"][0]["clients"]) == 6
    sampled = run("fedbn", settings | {"clients-per-round": 2, "rounds": 3})
    drawn = [tuple(row["stages"][0]["clients"]) for row in sampled.metrics]
    assert set(map(len, drawn)) == {2}
    assert len(set(drawn)) > 1
    assert (
        sampled.results["steps"][0]["images"]
        == run("fedbn", {"domains": "plain,tinted", "rounds": 1}).results["steps"][0]["images"]
    )


def manifest(folder, client_of=lambda domain, number: f"ward {number % 3}"):
    rows = []
    for domain in ("north", "south"):
        for number in range(24):
            path = f"{domain}-{number}.png"
            put(folder, path)
            split = "test" if number >= 18 else "train"
            rows.append((path, "ab"[number % 2], domain, split, client_of(domain, number)))
    with (folder / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "domain", "split", "client"), *rows])
    return str(folder / "list.csv")


def test_a_manifest_names_the_clients_of_both_scenarios(tmp_path):
    data = manifest(tmp_path, lambda domain, number: "late" if (domain, number % 3) == ("south", 0) else "early")
    silos = {member.name: (member.train, member.scored) for member in dealt("fedavg", data=data).roster.members}
    assert silos == {"early": ((30,), (10,)), "late": ((6,), (2,))}
    in_turn = {member.name: member.arrived for member in dealt("finetune", data=data).roster.members}
    assert in_turn == {"early": (18, 12), "late": (0, 6)}
    assert list(dealt("fedavg", data=data, **{"client-column": "none"}).population) == ["north", "south"]
    with pytest.raises(UserError, match="set client-column=none"):
        dealt("fedavg", data=data, **{"clients-per-domain": 2})


def test_only_held_out_images_may_lack_a_client(tmp_path):
    data = manifest(tmp_path, lambda domain, number: "" if number >= 18 else f"only {'ab'[number % 2]}")
    assert [member.scored for member in dealt("fedavg", data=data).roster.members] == [(6,), (6,)]
    with pytest.raises(UserError, match=r"1 training image\(s\) of 'north' have no client"):
        dealt("fedavg", data=manifest(tmp_path, lambda domain, number: "ward" if number else ""))


@pytest.mark.runs
def test_the_listing_keeps_the_clients(run, tmp_path):
    data = manifest(tmp_path)
    listing = run("fedavg", {"data": data, "rounds": 1}).folder / "listing.jsonl"
    rows = list(map(json.loads, listing.read_text().splitlines()[1:]))
    assert {row["client"] for row in rows if row["path"].endswith("-4.png")} == {"ward 1"}
    settings = configure(**short_settings("fedavg", {"data": data})).settings
    assert list(deal(SimulatedData(settings, listing).corpus, settings).population) == ["ward 0", "ward 1", "ward 2"]
    manifest(tmp_path, lambda domain, number: f"ward {number % 2}")
    with pytest.raises(UserError, match="at another client"):
        SimulatedData(settings, listing)
