"""A run stores the images that it read, and resumes on those."""

import json
import shutil
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from fedshift.common.errors import UserError
from fedshift.common.storage import cache
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.partition import simulated_data
from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from tests.support.helpers import configure, go_on, raising_in_round, same, short_settings
from tests.support.inputs import lesions, put, tree


def settings_for(data, **more):
    return configure(**short_settings("fedavg", {"data": str(data), **more})).settings


def store(data, file, **more):
    settings = settings_for(data, **more)
    read = SimulatedData(settings)
    file.write_bytes(read.listing(deal(read.corpus, settings).population).as_bytes())
    return read.corpus


def folders(root):
    return tree(root / "images", "{site}/{label}/{n}.png")


def manifest(root):
    return lesions(root, 6)


def manifest_beside_its_images(root):
    (root / "lists").mkdir()
    rows = [f"../{path.relative_to(root)},{path.parent.name}" for path in image_files(folders(root))]
    (root / "lists/all.csv").write_text("\n".join(["path,label", *rows]))
    return root / "lists/all.csv"


def archive(root):
    shutil.make_archive(root / "study", "zip", folders(root))
    shutil.rmtree(root / "images")
    return root / "study.zip"


def parquet(root):
    paths = image_files(folders(root))
    columns = {"image": [path.read_bytes() for path in paths], "label": [path.parent.name for path in paths]}
    pq.write_table(pa.table(columns | {"domain": ["clinic"] * len(paths)}), root / "train.parquet")
    return root / "train.parquet"


def digit_files_in_an_archive(root):
    (root / "digits").mkdir()
    for split in ("train", "test"):
        images = np.random.default_rng(len(split)).integers(256, size=(32, 32, 3, 6), dtype=np.uint8)
        savemat(root / f"digits/svhn_{split}_32x32.mat", {"X": images, "y": np.arange(6)[:, None] % 2})
    shutil.make_archive(root / "study", "gztar", root / "digits")
    return root / "study.tar.gz"


@pytest.mark.parametrize(
    "form", [folders, manifest, manifest_beside_its_images, archive, parquet, digit_files_in_an_archive]
)
def test_data_that_has_moved_is_opened_from_an_empty_cache_without_the_reader(tmp_path, monkeypatch, form):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "here").mkdir()
    data = form(tmp_path / "here")
    first = store(data, tmp_path / "listing")
    (tmp_path / "here").rename(tmp_path / "there")
    cache.prune(0)
    monkeypatch.setattr(simulated_data, "read_dataset", Mock(side_effect=AssertionError))
    again = SimulatedData(settings_for(tmp_path / "there" / data.relative_to(tmp_path / "here")), tmp_path / "listing")
    assert (again.corpus.fingerprint(), again.corpus.account) == (first.fingerprint(), first.account)


def test_the_same_images_in_another_form_are_read_anew_and_accepted(tmp_path):
    first = store(folders(tmp_path), tmp_path / "listing")
    assert (
        SimulatedData(settings_for(archive(tmp_path)), tmp_path / "listing").corpus.fingerprint() == first.fingerprint()
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda file: file.unlink(), "1 image gone: north/benign/0.png$"),
        (lambda file: shutil.copy(file.with_name("1.png"), file), "1 image with other pixels: north/benign/0.png$"),
        (
            lambda file: file.rename(file.parents[1] / "malignant/9.png"),
            "gone: north/benign/0.png\n.* new: north/malignant/9",
        ),
    ],
)
def test_images_that_differ_are_named(tmp_path, change, named):
    store(data := folders(tmp_path), tmp_path / "listing")
    change(data / "north/benign/0.png")
    with pytest.raises(UserError, match=named):
        SimulatedData(settings_for(data), tmp_path / "listing")


@pytest.mark.parametrize(
    ("new", "named"),
    [
        ("clinic-0-0.png,malignant,clinic,L0\n", "with another label"),
        ("clinic-0-0.png,benign,clinic,L2\n", "in another group"),
        ("", "gone"),
    ],
)
def test_an_edit_of_the_manifest_is_never_passed_over(tmp_path, new, named):
    store(data := manifest(tmp_path), tmp_path / "listing")
    data.write_text(data.read_text().replace("clinic-0-0.png,benign,clinic,L0\n", new))
    with pytest.raises(UserError, match=f"1 image {named}: clinic-0-0.png$"):
        SimulatedData(settings_for(data), tmp_path / "listing")


def test_a_setting_that_leaves_out_listed_files_is_never_passed_over(tmp_path):
    store(data := folders(tmp_path), tmp_path / "listing")
    with pytest.raises(UserError, match="4 images gone"):
        SimulatedData(settings_for(data, ignore="0.png"), tmp_path / "listing")


def test_images_that_the_run_left_out_stay_out(tmp_path):
    data = put(folders(tmp_path), *(f"north/other/{n}.png" for n in range(3)))
    (data / "north/benign/empty.png").touch()
    chosen = {"classes": "benign,malignant", "skip-unreadable": True}
    first = store(data, tmp_path / "listing", **chosen)
    shutil.rmtree(data / "north/other")
    again = SimulatedData(settings_for(data, **chosen), tmp_path / "listing").corpus
    assert (again.fingerprint(), again.account.lost) == (first.fingerprint(), 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-40],
        lambda text: text[: text.rindex("{")],
        lambda text: text.replace('"label"', '"x"'),
    ],
)
def test_a_damaged_listing_is_named(tmp_path, damage):
    store(data := folders(tmp_path), file := tmp_path / "listing")
    file.write_text(damage(file.read_text()))
    with pytest.raises(UserError, match="listing is damaged"):
        SimulatedData(settings_for(data), file)


def test_a_run_names_the_images_that_it_scored_and_no_patient_is_on_both_sides(run, tmp_path):
    finished = run("fedavg", {"data": str(lesions(tmp_path, 10)), "calibration": 0.25, "rounds": 1})
    _, *rows = map(json.loads, (finished.folder / "listing.jsonl").read_text().splitlines())
    assert Counter(tuple(row["used_to"]) for row in rows) == {("train",): 18, ("calibrate",): 6, ("score",): 6}
    assert finished.results["evaluation"]["overall"]["images"] == 6
    assert len({(row["group"], *row["used_to"]) for row in rows}) == 10


def test_a_run_resumes_although_its_folder_has_gained_files_that_would_stop_a_new_one(run, own_digits, tmp_path):
    settings = {"data": str(own_digits), "domains": "plain"}
    unbroken = run(settings=settings)
    with pytest.raises(KeyboardInterrupt):
        run(settings=settings, out=tmp_path / "stopped", intercept=raising_in_round(2, KeyboardInterrupt))
    put(own_digits, "plain/0/new.png", "plain/loose.png")
    with pytest.raises(UserError, match="lies beside class folders"):
        run(settings=settings)
    assert same(unbroken.weights, go_on(None, tmp_path / "stopped", resume=True).weights)
