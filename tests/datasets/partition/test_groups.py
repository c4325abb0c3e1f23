"""A patient's images stay on one side of every split, fold and shard."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from fedshift.datasets.partition.splits import deal_groups
from fedshift.datasets.reading.dataset import read_dataset
from tests.support.helpers import configure, short_settings
from tests.support.inputs import cli, lesions, put, tree


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6)), min_size=6, max_size=60), st.integers(2, 6))
def test_groups_are_dealt_whole_and_no_part_is_empty(patients, parts):
    groups = np.repeat(np.arange(len(patients)), [size for _, size in patients])
    labels, rows = np.array([label for label, _ in patients])[groups], np.arange(len(groups))
    dealt = deal_groups(rows, labels, groups, np.ones(parts), np.random.default_rng(0))
    assert sorted(np.concatenate(dealt)) == list(rows)
    assert min(map(len, dealt)) > 0
    assert sum(len(set(groups[part])) for part in dealt) == len(patients)


def test_groups_are_stratified():
    groups = np.repeat(np.arange(100), 3)
    labels = (groups < 10).astype(int)
    _, held = deal_groups(np.arange(300), labels, groups, np.array([0.8, 0.2]), np.random.default_rng(1))
    assert np.bincount(labels[held]).tolist() == [54, 6]


def population(data, method, **settings):
    settings = configure(**short_settings(method, {"data": str(data), **settings})).settings
    corpus = SimulatedData(settings).corpus
    return corpus, deal(corpus, settings)


@pytest.mark.parametrize("more", [{}, {"validation": 0.25, "calibration": 0.2}, {"folds": 3, "fold": 2}])
def test_no_patient_is_in_two_places_even_across_domains(tmp_path, more):
    corpus, dealt = population(lesions(tmp_path, 40, sites=("old", "new")), "finetune", retain="all", **more)

    def patients(rows):
        return {group for name, part in rows.items() for group in corpus.domains[name].groups[part]}

    clients = dealt.population.values()
    sides = [[c.train[-1] for c in clients], [c.scored[-1] for c in clients], [c.calibration for c in clients]]
    sides = [set().union(*map(patients, side)) for side in sides]
    assert sides[1]
    assert sum(map(len, sides)) == len(set().union(*sides))
    shards = [patients({"new": c.train[-1]["new"]}) for c in clients if "new" in c.train[-1]]
    assert len(shards) > 1
    assert sum(map(len, shards)) == len(set().union(*shards))


def test_the_folds_cover_every_image_once_and_shared_names_are_pointed_out(tmp_path):
    data = lesions(tmp_path, 12, sites=("a", "b"))
    folds = [population(data, "fedavg", folds=3, fold=fold)[1] for fold in (1, 2, 3)]
    assert sorted(row for fold in folds for row in fold.population["b"].scored[0]["b"]) == list(range(36))
    assert "occur at more than one site" in folds[0].roster.notes[0]
    with pytest.raises(UserError, match="only 12 group"):
        population(data, "fedavg", folds=13)
    with pytest.raises(UserError, match="since a group stays whole"):
        population(data, "finetune", clients=12)


def test_lesions_without_signal_score_like_a_coin(run, tmp_path):
    settings = {"data": str(lesions(tmp_path, 100)), "backbone": "random-conv", "backbone-width": 64, "image-size": 48}
    assert 25 < run("fedridge", settings).results["last"] < 75
    assert run("fedridge", settings | {"group-by": "none"}).results["last"] > 90


def groups_of(data, **settings):
    return {item.group for items in read_dataset(data, Reading(**settings)).domains.values() for item in items}


def test_where_groups_come_from(tmp_path):
    put(tmp_path, "a.png", "b.png", "c.png")
    rows = "a.png,x,P1,l1,w\nb.png,y, p1,l2,w\nc.png,y,NA,l3,v\n"
    (manifest := tmp_path / "list.csv").write_text(f"path,label,Patient ID,lesion,ward\n{rows}")
    assert groups_of(manifest) == {"p1", None}
    assert groups_of(manifest, group_by="Ward") == {"w", "v"}
    assert groups_of(manifest, group_by="none") == {None}
    below = tree(tmp_path / "below", "{site}/{label}/{label}/{n}/scan.png", count=2)
    assert groups_of(below, group_by="folder") == {"benign", "malignant"}
    assert groups_of(below) == {None}
    above = tree(tmp_path / "above", "{site}/p{n}/{label}/scan.png", count=2)
    assert groups_of(above, layout="domain/group/class") == {"p0", "p1"}
    flat = tree(tmp_path / "flat", "{site}/{label}/{n}.png")
    for data, asked, message in [
        (manifest, "bed", "no column 'bed'"),
        (flat, "bed", "column"),
        (flat, "folder", "none"),
    ]:
        with pytest.raises(UserError, match=message):
            groups_of(data, group_by=asked)


def test_the_check_reports_what_crosses_a_given_split(tmp_path):
    rows = lesions(tmp_path, 8).read_text().splitlines()
    Image.open(tmp_path / "clinic-5-0.png").resize((96, 96)).save(tmp_path / "copy.jpg")
    splits = [f"{row},{'test' if '-7-' in row or '-6-2' in row else 'train'}" for row in rows[1:]]
    (tmp_path / "split.csv").write_text("\n".join([f"{rows[0]},split", *splits, "copy.jpg,malignant,clinic,L9,test"]))
    report = json.loads(cli("data", "check", tmp_path / "split.csv", "--json").stdout)
    assert report["crossing_groups"] == [{"domain": "clinic", "group": "l6"}]
    assert {held.rpartition("/")[2] for held, _ in report["near_duplicates"]} == {"clinic-6-2.png", "copy.jpg"}
    assert report["domains"]["clinic"]["by_split"]["test"] == {"benign": 1, "malignant": 4}
    assert "Groups across splits (1)" in cli("data", "check", tmp_path / "split.csv").stdout
