"""`predict --per-group` gives each patient one row."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.results.predictions import Prediction
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.reading.group_names import group_names
from fedshift.model.per_group import per_group
from fedshift.model.predict import Labelling
from tests.support.inputs import cli


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_it_agrees_with_evaluate_and_needs_no_labels(run, digits, tmp_path):
    folder = run("fedridge", {"backbone": "random-conv", "min-shard": 0, "domains": "plain"}).folder
    listed = [
        (path, domain, f"p{number // 3}", path.parent.name)
        for domain in ("slanted", "tinted")
        for number, path in enumerate(image_files(digits / domain))
    ]
    for name, width in (("labelled", 4), ("bare", 3)):
        table = [("path", "site", "patient", "label"), *listed]
        (tmp_path / f"{name}.csv").write_text("".join(",".join(map(str, row[:width])) + "\n" for row in table))
    out = tmp_path / "out.csv"
    assert cli("predict", folder, tmp_path / "bare.csv", "--probabilities", "--csv", out).exit_code == 0
    of_images = np.array([float(row["p_1"]) for row in rows_of(out)])
    done = cli("predict", folder, tmp_path / "bare.csv", "--per-group", "--probabilities", "--csv", out)
    assert done.exit_code == 0, done.output
    rows = rows_of(out)
    assert list(rows[0])[:5] == ["group", "images", "label", "confidence", "p_0"]
    assert {row["images"] for row in rows} == {"3"}
    assert [float(row["p_1"]) for row in rows] == pytest.approx(of_images.reshape(16, 3).mean(1))

    truth = {f"{domain}/{patient}": label for _, domain, patient, label in listed}
    confusion = confusion_matrix([truth[row["group"]] for row in rows], [row["label"] for row in rows])
    scores = json.loads(cli("evaluate", folder, "--data", tmp_path / "labelled.csv", "--json").stdout)
    assert confusion.tolist() == scores["by_group"]["overall"]["confusion"]
    printed = cli("predict", folder, tmp_path / "bare.csv", "--per-group").stdout
    assert printed.startswith("group\timages\tlabel\tconfidence\nslanted/p0\t3\t")


def test_the_threshold_applies_to_the_mean_and_an_image_without_a_group_is_its_own():
    predictions = [Prediction(Path(name), "", 0) for name in "xyz"]
    images = Labelling(predictions, {"well": [0.9, 0.5, 0.8], "ill": [0.1, 0.5, 0.2]}, [], [1, 7, 2])
    groups = per_group(images, {Path("x"): "p1", Path("y"): "p1"}, Calibration(threshold=0.25))
    assert groups.predictions == [("p1", 2, "ill", pytest.approx(0.3)), ("z", 1, "well", 0.8)]
    assert groups.distances == [7, 2]
    assert "No group was found for 1 image" in groups.remarks[0]


def found_in(root, digits, files, given=("",), **settings):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_files(digits)[0], root / file)
    names = group_names([root / each for each in given], Reading(**settings), ("well", "ill"))
    return [names.get(root / file) for file in files]


@pytest.mark.parametrize("given", [[""], ["patient1", "patient2"], ["patient1/a.png", "patient1/b.png", "patient2"]])
def test_paths_name_patients(tmp_path, digits, given):
    files = ["patient1/a.png", "patient1/b.png", "patient2/a.png"]
    assert found_in(tmp_path, digits, files, given) == ["patient1", "patient1", "patient2"]


def test_folders_are_patients_only_if_asked(tmp_path, digits):
    files = ["x/a.png", "x/b.png", "y/a.png"]
    assert found_in(tmp_path, digits, files, group_by="folder") == ["x", "x", "y"]
    with pytest.raises(UserError, match="No image has a group"):
        found_in(tmp_path, digits, files)


def test_a_table_in_the_folder_names_patients(tmp_path, digits):
    (tmp_path / "list.csv").write_text("file,who\na.png,P-01\nb.png,p01\n")
    assert found_in(tmp_path, digits, ["a.png", "b.png", "c.png"], group_by="who") == ["P-01", "P-01", None]
    assert set(group_names([tmp_path / "list.csv"], Reading(group_by="who"), ()).values()) == {"P-01"}


def test_one_id_in_two_domains_is_two_patients(tmp_path, digits):
    files = [f"{site}/{name}/case{n}.png" for site in "ab" for name, n in (("well", 1), ("well", 2), ("ill", 3))]
    assert found_in(tmp_path, digits, files) == [f"{site}/case{n}" for site in "ab" for n in (1, 2, 3)]
