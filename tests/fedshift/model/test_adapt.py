"""`fedshift adapt`: a new site adapts a finished model with no source online."""

import csv
import shutil
from pathlib import Path

import pytest

from fedshift.common.errors import UserError
from fedshift.common.storage.model_file import load_model, save_model
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.adapt import adapt
from fedshift.model.predict import Predictor
from tests.support.helpers import Finished, same
from tests.support.inputs import cli

RANDOM = {"backbone": "random-conv"}
SOURCES = {"scenario": "cross-silo", "domains": "plain,slanted"}
ALWAYS = {"fall-back": False}
QUICK = {"local-epochs": 1, "batch-size": 8, **ALWAYS}


def test_a_closed_form_model_adapts_as_it_would_have_within_a_run(run, digits, tmp_path):
    within = run("fedridge-adapt", RANDOM | ALWAYS)
    sources = shutil.copytree(within.folder, tmp_path / "sources")
    save_model(sources / "model.safetensors", within.model("start"), load_model(sources / "model.safetensors")[1])
    cli("adapt", sources, "--data", digits / "tinted", "--out", tmp_path / "again", "--set", "fall-back=false")
    for name, tensor in Finished(tmp_path / "again").weights.items():
        assert tensor.flatten().tolist() == pytest.approx(within.weights[name].flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("method", "settings", "adapter"),
    [("fedridge", RANDOM | SOURCES, "fedridge-adapt"), ("fedavg", SOURCES, "shot"), ("fedbn", SOURCES, "shot")],
)
def test_the_new_folder_predicts_what_it_wrote_and_no_label_is_read(run, digits, tmp_path, method, settings, adapter):
    finished, given = run(method, settings), QUICK if adapter == "shot" else ALWAYS
    assert adapt(finished.folder, digits / "tinted", tmp_path / "new", given).method == adapter
    adapted = Finished(tmp_path / "new")
    assert not same(finished.weights, adapted.weights)
    assert [event["action"] for event in adapted.results["history"]][-1] == "adapted"
    rows = list(csv.DictReader((adapted.folder / "predictions.csv").open()))
    predicted = Predictor(adapted.folder).predict([Path(row["path"]) for row in rows])
    assert len(rows) == 24
    assert [row["label"] for row in rows] == [row.label for row in predicted]

    (flat := tmp_path / "flat").mkdir()
    for place, path in enumerate(reversed(image_files(digits / "tinted"))):
        shutil.copy(path, flat / f"{place}.png")
    adapt(finished.folder, flat, tmp_path / "from-flat", given)
    assert same(adapted.weights, Finished(tmp_path / "from-flat").weights)


def test_a_source_free_model_adapts_by_its_own_method(run, digits, tmp_path):
    finished = run("decision")
    assert adapt(finished.folder, digits / "plain", tmp_path / "new", QUICK).method == "decision"
    assert not same(finished.weights, Finished(tmp_path / "new").weights)


@pytest.mark.parametrize("method", ["kd3a", "source-only"])
def test_the_classifier_stays_fixed(run, digits, tmp_path, method):
    finished = run(method)
    adapt(finished.folder, digits / "plain", tmp_path / "new", QUICK)
    adapted = Finished(tmp_path / "new").weights
    classifier = {name: tensor for name, tensor in finished.weights.items() if tensor.shape == (4, 32)}
    assert same(classifier, adapted)
    assert not same(finished.weights, adapted)


@pytest.mark.parametrize(
    ("folder", "given", "message"),
    [
        ("tinted", {"method": "fdac"}, "cannot adapt a model without its sources"),
        ("tinted", {"method": "shot"}, "all frozen"),
        ("tinted", {"image-size": 32}, "comes from the finished model"),
        ("tinted/0", {}, "needs 10 images or more"),
    ],
)
def test_what_cannot_work_is_explained_and_writes_nothing(run, digits, tmp_path, folder, given, message):
    with pytest.raises(UserError, match=message):
        adapt(run("fedridge", RANDOM | SOURCES).folder, digits / folder, tmp_path / "new", given)
    assert not (tmp_path / "new").exists()


def test_the_closed_form_method_needs_a_closed_form_model_and_its_sums(run, digits, tmp_path):
    with pytest.raises(UserError, match="only a closed-form model"):
        adapt(run("fedavg", SOURCES).folder, digits / "tinted", tmp_path / "new", {"method": "fedridge-adapt"})
    finished = run("fedridge", RANDOM | SOURCES)
    for name in ("summary", "checkpoint"):
        (finished.folder / f"{name}.safetensors").unlink()
    with pytest.raises(UserError, match="comes without summary"):
        adapt(finished.folder, digits / "tinted", tmp_path / "new", {})
