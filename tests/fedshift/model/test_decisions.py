"""From a finished run to decisions: its own test split, subgroups, mistakes and thresholds."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, recall_score

import fedshift
from fedshift.common.storage.model_file import load_model
from fedshift.model.predict import Predictor
from tests.support.helpers import Finished, short_run
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH

pytestmark = [pytest.mark.runs, pytest.mark.xdist_group("decisions")]
RIDGE = {"backbone": "random-conv", "scenario": "cross-silo", "test-fraction": 0.5}
PATIENTS = {"north": 160, "south": 160, "west": 24}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Each patient has two noisy images, which are a little brighter with the disease."""
    folder, rng = tmp_path_factory.mktemp("patients"), np.random.default_rng(0)
    rows = [["path", "domain", "label", "patient", "scanner"]]
    for site, patients in PATIENTS.items():
        for patient, image in np.ndindex(patients, 2):
            pixels = rng.normal(110 + 25 * (patient % 2) + 15 * rng.normal(), 25, (16, 16)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / (name := f"{site}-{patient}-{image}.png"))
            rows.append([name, site, ("benign", "malignant")[patient % 2], f"{site}{patient}", ("=A", "")[image]])
    with (folder / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "list.csv"


@pytest.fixture(scope="module")
def finished(manifest, tmp_path_factory):
    return short_run("fedridge", RIDGE | {"data": str(manifest)}, tmp_path_factory.mktemp("runs") / "run")


def printed(*arguments):
    result = cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_run_and_evaluate_give_one_set_of_scores(finished):
    own = json.loads(printed("evaluate", finished.folder, "--json"))
    assert own == finished.results["evaluation"]
    assert own["overall"]["accuracy"] == pytest.approx(finished.results["last"])
    assert own["by_group"]["overall"]["images"] == own["overall"]["images"] / 2 == 172


@pytest.mark.parametrize("per_group", [[], ["--per-group"]])
def test_the_list_of_outcomes_gives_the_scores(finished, tmp_path, per_group):
    for _ in range(2):  # It replaces its own output.
        printed("evaluate", finished.folder, "--csv", tmp_path / "each.csv", *per_group)
    table = pd.read_csv(tmp_path / "each.csv")
    evaluation = finished.results["evaluation"]
    scores = (evaluation["by_group"] if per_group else evaluation)["overall"]
    assert scores["images"] == len(table)
    assert scores["accuracy"] == pytest.approx(100 * accuracy_score(table.label, table.prediction))
    assert ((table.correct == "yes") == (table.label == table.prediction)).all()


def test_scores_by_a_column(finished, tmp_path):
    found = json.loads(printed("evaluate", finished.folder, "--by", "Scanner", "--json", "--csv", tmp_path / "e.csv"))
    table = pd.read_csv(tmp_path / "e.csv")
    for value, ending in (("=A", "-0.png"), ("(empty)", "-1.png")):
        part = table[table.path.str.endswith(ending)]
        expected = 100 * recall_score(part.label, part.prediction, pos_label="malignant")
        assert found["per_domain"][value]["sensitivity"]["malignant"] == pytest.approx(expected)
    assert found["by_group"]["overall"] == finished.results["evaluation"]["by_group"]["overall"]
    assert "Did you mean 'scanner'" in cli("evaluate", finished.folder, "--by", "scaner").stderr


def test_the_sheet_replaces_only_its_like(finished, manifest, tmp_path):
    for _ in range(2):
        printed("evaluate", finished.folder, "--sheet", tmp_path / "worst.png")
    assert Image.open(tmp_path / "worst.png").width > 1000
    assert (
        "not an earlier output" in cli("evaluate", finished.folder, "--sheet", manifest.parent / "west-0-0.png").stderr
    )


def test_each_site_with_enough_patients_gets_a_threshold_and_the_others_the_shared_one(finished, manifest, tmp_path):
    said = printed("threshold", finished.folder, "--sensitivity", 0.9, "--prevalence", 0.05, "--out", tmp_path / "new")
    assert "west: no promise of its own" in said
    assert "takes 29 patients with malignant, and there are 6" in said
    assert "PPV" in said
    new = Finished(tmp_path / "new")
    assert sorted(new.results["promise"]["thresholds"]) == new.results["site_heads"] == ["north", "south"]
    assert json.loads(printed("evaluate", new.folder, "--json")) == new.results["evaluation"]
    assert new.results["evaluation"]["per_domain"]["north"]["sensitivity"]["malignant"] >= 90
    shared, north, west = (Predictor(new.folder, site=site) for site in (None, "north", "west"))
    assert (west.calibration, west.head_file) == (shared.calibration, None)
    assert north.calibration.threshold == new.results["promise"]["thresholds"]["north"] != shared.calibration.threshold
    printed("export", new.folder, "--site", "north", "--folder", tmp_path / "handed")
    files = sorted(manifest.parent.glob("north-1*.png"))
    assert Predictor(tmp_path / "handed").predict(files) == north.predict(files)
    printed("report", new.folder, "--html", tmp_path / "page.html")
    assert "For malignant, the threshold has a sensitivity" in (tmp_path / "page.html").read_text()
    assert "got a threshold" in printed("record", new.folder)


def test_a_threshold_can_be_moved_and_set_for_one_site(finished, manifest, tmp_path):
    printed("threshold", finished.folder, "--sensitivity", 0.9, "--site", "north", "--out", tmp_path / "first")
    printed("threshold", tmp_path / "first", "--sensitivity", 0.6, "--site", "north", "--out", tmp_path / "second")
    first, second = (load_model(tmp_path / name / "model.safetensors")[1] for name in ("first", "second"))
    assert first.calibration.threshold < second.calibration.threshold
    assert Predictor(tmp_path / "second").head_file


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sensitivity", 0.99], "takes 299 patients"),
        (["--sensitivity", 90], "between 0 and 1"),
        (["--sensitivity", 0.9, "--positive-class", "malign"], "Did you mean 'malignant'"),
    ],
)
def test_what_cannot_be_promised_writes_nothing(finished, tmp_path, arguments, message):
    assert message in cli("threshold", finished.folder, *arguments, "--out", tmp_path / "new").stderr
    assert not (tmp_path / "new").exists()


def test_one_class_of_several_gets_a_threshold(run, digits, tmp_path):
    folder = run("fedbn").folder
    asked = ["--sensitivity", 0.5, "--confidence", 0.8, "--out", tmp_path / "new"]
    assert "--positive-class" in cli("threshold", folder, *asked).stderr
    printed("threshold", folder, *asked, "--positive-class", "2")
    assert fedshift.load(tmp_path / "new").evaluate()["overall"]["sensitivity"]["2"] == 100


def test_a_run_with_a_threshold_has_one_accuracy(run, manifest):
    results = run("fedridge", RIDGE | {"data": str(manifest), "sensitivity": 0.9}).results
    assert results["last"] == pytest.approx(results["evaluation"]["overall"]["accuracy"])
    assert any("takes 29 patients" in warning for warning in results["warnings"])


@pytest.mark.parametrize("is_masked", [False, True])
def test_real_sites_are_scored_by_patient_and_list_their_own_mistakes(sites, manifest, tmp_path, is_masked):
    federation = sites(ONE_EACH).with_keys()
    table = pd.read_csv(manifest)
    for config, site in zip(federation.configs.values(), PATIENTS, strict=True):
        config["data"] = str(manifest.with_name(f"{site}.csv"))
        table[table.domain == site].to_csv(config["data"], index=False)
    evaluation = federation.run("fedridge", RIDGE | {"secure-aggregation": is_masked}).results["evaluation"]
    assert evaluation["by_group"]["overall"]["images"] == 172
    (own,) = (federation.folder / "plain/runs").iterdir()
    assert "give --data" in cli("evaluate", own).stderr
    data = ["--data", manifest.with_name("north.csv"), "--site", "plain"]
    found = json.loads(printed("evaluate", own, *data, "--json", "--csv", tmp_path / "own.csv"))
    assert (
        found["by_group"]["overall"]["confusion"]
        == Finished(own).results["evaluation"]["by_group"]["overall"]["confusion"]
    )
