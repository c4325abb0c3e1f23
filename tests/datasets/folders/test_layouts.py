"""Folders are read as their owners mean them, or the reading stops and offers a choice."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.datasets.partition.simulated_data import deal
from fedshift.datasets.partition.site_data import SiteData, describe_site
from fedshift.datasets.reading.dataset import read_dataset
from tests.support.helpers import configure, same, set_flags, short_run, short_settings
from tests.support.inputs import CLASSES, SITES, cli, corpus, put, tree

FEW = {"clients": 1, "clients-per-round": 1, "new-clients": 0, "transition": 1}


def outline(data, **more):
    loaded = corpus(data, **more)
    counts = {name: (d.train.sum(), d.validation.sum(), d.test.sum()) for name, d in loaded.domains.items()}
    return loaded.classes, counts


@pytest.mark.parametrize(
    ("patterns", "counts"),
    [
        (["{label}/{site}{n}.png"], {"study": (24, 0, 0)}),
        (["train/{label}/{n}.png", "val/{label}/{n}.png", "test/{label}/{n}.png"], {"study": (12, 12, 12)}),
        (["train/{label}/{n}.png"], {"study": (12, 0, 0)}),
        (["north/{label}/patient-{kind}{n}/{site}.png"], {"north": (24, 0, 0)}),
        (["north/{label}/20{kind}0{n}17/{site}.png"], {"north": (24, 0, 0)}),
        (["{site}/{label}/patient-{n}/1.png"], dict.fromkeys(SITES, (12, 0, 0))),
        (["{site}/Training/{label}/{n}.png", "{site}/Testing/{label}/{n}.png"], dict.fromkeys(SITES, (12, 0, 12))),
        (["{site}/train/{label}/{n}.png", "{site}/valid/{label}/{n}.png"], dict.fromkeys(SITES, (12, 12, 0))),
        (["train_set/{site}/{label}/{n}.png", "TEST SET/{site}/{label}/{n}.png"], dict.fromkeys(SITES, (12, 0, 12))),
        (["{site}/{label}/{n}.png", "validation/{label}/{n}.png"], dict.fromkeys([*SITES, "validation"], (12, 0, 0))),
        (["{site}/{label}/{n}.jfif", "{site}/{label}/{n}.JPE"], dict.fromkeys(SITES, (24, 0, 0))),
    ],
)
def test_usual_layouts_need_no_setting(tmp_path, patterns, counts):
    for pattern in patterns:
        data = tree(tmp_path / "study", pattern)
    assert outline(data) == (CLASSES, counts)
    assert outline(data, domains=list(counts)) == (CLASSES, counts)  # as the workers and a resumed run read it


@pytest.mark.parametrize(
    ("patterns", "reason", "domains"),
    [
        (["{label}/patient-{kind}{n}/{site}.png"], "named like patients", ["study"]),
        (["{label}/Case {n}/{site}.png"], "named like patients", ["study"]),
        (["{label}/{label}{n}son/{site}.png"], "share few or none", ["study"]),
        (["north/{label}/{label}{n}son/{site}.png"], "share few or none", ["north"]),
        (["train/{label}/P00{kind}{n}/1.png", "test/{label}/P01{kind}{n}/1.png"], "patients", ["study"]),
        (["{site}/{site}-{n}/{label}/1.png"], "share few or none", SITES),
        (["{site}/train_2020/{label}/{n}.png", "{site}/test_2021/{label}/{n}.png"], "like splits", SITES),
        (["chest-train/{label}/{n}.png", "chest-test/{label}/{n}.png"], "domains would be named like", ["study"]),
    ],
)
def test_a_doubt_stops_with_both_readings_and_the_first_is_the_right_one(tmp_path, patterns, reason, domains):
    for pattern in patterns:
        data = tree(tmp_path / "study", pattern)
    with pytest.raises(UserError, match=reason) as raised:
        corpus(data)
    right, usual = re.findall(r"--set layout=(\S+)", str(raised.value))
    assert (outline(data, layout=right)[0], list(outline(data, layout=right)[1])) == (CLASSES, list(domains))
    assert read_dataset(data, Reading(layout=usual)).labels != read_dataset(data, Reading(layout=right)).labels


def test_a_setting_keeps_the_reading_that_is_in_doubt(tmp_path):
    tree(tmp_path / "disjoint", "{site}/{site}-{label}/{n}.png")
    assert len(outline(tmp_path / "disjoint", layout="domain/class")[0]) == 4
    assert len(outline(tmp_path / "disjoint", domains="north,south")[0]) == 4
    for name in ("training", "testing"):
        tree(tmp_path / "named", f"{{site}}/{name}/{{n}}.png")
    with pytest.raises(UserError, match="layout=domain/class "):
        corpus(tmp_path / "named")
    assert outline(tmp_path / "named", layout="domain/class")[0] == ("testing", "training")


def test_a_named_layout_gives_the_order_of_the_usual_reading(digits):
    assert corpus(digits, layout="domain/split/class").fingerprint() == corpus(digits).fingerprint()


def test_validation_images_are_never_trained_on_and_are_scored_on_request(tmp_path, run):
    for split, count in (("train", 6), ("test", 2)):
        data = tree(tmp_path / "study", f"{{site}}/{split}/{{label}}/{{n}}.png", count)
    without = run(settings={"data": str(data)})
    tree(data, "{site}/val/{label}/{n}.png", 3)
    tested, validated = run(settings={"data": str(data)}), run(settings={"data": str(data), "validation": 0.1})
    assert same(without.weights, tested.weights)
    assert tested.results["steps"][-1]["images"] == dict.fromkeys(SITES, 4)
    assert (validated.results["scored_on"], validated.results["steps"][-1]["images"]["north"]) == ("validation", 6)
    config = configure(**short_settings("pl", {"data": str(data), "target": "south"}))
    population = deal(corpus(data, "pl", target="south"), config.settings).population
    assert [len(holdings.train[0][name]) for name, holdings in population.items()] == [12, 12]


@pytest.mark.parametrize("ending", ["npy", "heic", "nii.gz"])
def test_a_class_that_would_vanish_stops_every_command(tmp_path, ending):
    data = put(tree(tmp_path / "study", "{site}/{label}/{n}.png"), f"north/atypical/1.{ending}")
    with pytest.raises(UserError, match=r"(?s)'atypical' would vanish.*ignore=atypical.*Passed over 1 file"):
        corpus(data)
    assert "'atypical' would vanish" in cli("data", "check", data).output
    assert outline(data, ignore="atypical")[0] == CLASSES


def test_skipping_unreadable_files_cannot_take_a_class_away(tmp_path):
    data = tree(tmp_path, "{site}/{label}/{n}.png")
    (data / "north/atypical").mkdir()
    (data / "north/atypical/1.png").touch()
    with pytest.raises(UserError, match="'atypical' would vanish"):
        corpus(data, skip_unreadable=True)


def test_every_file_is_used_or_counted_with_its_reason(tmp_path, run):
    data = tree(tmp_path / "study", "{site}/{label}/{n}.png")
    put(data, "overview.png", "north/benign/x.heic", "north/benign/x.nii", "north/.trash/1.png", "north/notes.txt")
    put(data, "west/benign/1.png", "north/other/1.png", "south/benign/1_mask.png")
    chosen = {"domains": "north,south", "classes": "benign,malignant", "ignore": "*_mask*"}
    report = json.loads(cli("data", "check", data, "--json", *set_flags(chosen)).stdout)
    assert [len(paths) for paths in report["not_used"].values()] == [1] * 8
    finished = run(settings={"data": str(data), **chosen})
    assert finished.results["unused_images"] == 3
    assert "Passed over 8 files" in finished.results["warnings"][0]
    assert "Passed over 4 files" in cli("predict", finished.folder, data).stderr


def test_masks_among_the_images_are_pointed_out(tmp_path):
    data = tree(tmp_path, "{site}/{label}/{n}.png")
    put(data, "north/benign/1_mask.png", "south/benign/masks/1.png")
    Image.fromarray(np.tri(64, dtype=np.uint8) * 255).save(data / "north/benign/2_tumor.png")
    Image.new("L", (8, 8)).save(data / "north/benign/black.png")
    found = {Path(each["path"]).name for each in json.loads(cli("data", "check", data, "--json").stdout)["non_samples"]}
    assert found == {"1_mask.png", "1.png", "2_tumor.png", "black.png"}
    with pytest.raises(UserError, match="2 images may be masks"):
        corpus(data)
    assert corpus(data, allow="masks").classes == CLASSES


@pytest.mark.parametrize("odd", ["caf\udce9", "two\nlines", "\x1b[2Jwipe"])
def test_odd_names_of_files_are_handled_and_those_of_classes_refused(tmp_path, run, odd):
    data = put(tree(tmp_path / "study", "{site}/{label}/{n}.png"), f"north/benign/{odd}.png", f"north/{odd}.heic")
    folder = run(settings={"data": str(data)}).folder
    predicted = cli("predict", folder, data)
    assert len(predicted.stdout.splitlines()) == 25
    assert "\x1b[2J" not in predicted.output + cli("data", "check", data).output
    shutil.move(data / "north/benign", data / "north" / odd)
    refused = cli("data", "check", data, "--domains", "north,south")
    assert refused.exit_code == 2
    assert ascii(odd)[1:-1] in refused.output
    assert "Rename it" in refused.output


SPLITS = [[""], ["train", "test"], ["Training", "Testing"], ["train", "val", "test"], ["test"]]
BELOW = ["", "patient-{number}", "MRN{number}00", "secret {label} {n}", "patient-{number}/secret study"]


@st.composite
def trees(draw):
    """The names of a tree's files. Every name below a class holds 'patient', 'MRN' or 'secret'."""
    wrapper, below = draw(st.sampled_from(["", "wrap"])), draw(st.sampled_from(BELOW))
    sites, splits = draw(st.sampled_from([[""], ["north"], SITES])), draw(st.sampled_from(SPLITS))
    splits_first, names = draw(st.booleans()), []
    for site in sites:
        for split in splits:
            for label in CLASSES:
                for n in range(draw(st.integers(1, 3))):
                    levels = [split, site] if splits_first else [site, split]
                    inner = below.format(number=len(names), label=label, n=n)
                    names.append("/".join(filter(None, [wrapper, *levels, label, inner, f"secret-{n}.png"])))
    stray = draw(st.sampled_from([[], ["x.npy"], ["x.txt"], [".x.png"], ["x.png"], ["secret-unread/x.heic"]]))
    return names + [str(Path(draw(st.sampled_from(names))).with_name("x").parent / name) for name in stray]


@pytest.mark.runs
@settings(max_examples=60)
@given(trees())
def test_the_check_and_a_run_agree_and_no_name_below_a_class_leaves_a_site(names):
    with tempfile.TemporaryDirectory() as scratch:
        data = put(Path(scratch, "data"), *names)
        checked = cli("data", "check", data, "--json")
        try:
            results = short_run("finetune", {"data": str(data), "rounds": 1, **FEW}, Path(scratch, "run")).results
        except UserError:
            assert checked.exit_code == 2
        else:
            report = json.loads(checked.stdout)
            assert checked.exit_code == 0
            assert results["classes"] == report["classes"] == list(CLASSES)
            used = sum(domain["images"] for domain in report["domains"].values())
            assert results["domains"] == list(report["domains"])
            assert used + sum(map(len, report["not_used"].values())) == len(set(names))

        try:
            site = SiteData(
                "clinic", data, (), configure(**short_settings("finetune", {})).settings, None, lambda _: None
            )
        except UserError:
            return
        sent = {name for domain, part in site.report(0).items() for name in (domain, *part.classes)}
        assert not re.search("patient|MRN|secret", " ".join(sent))
        shown = "\n".join(describe_site(site.dataset)).partition("will be sent")[2]
        assert all(name in shown for name in sent)
