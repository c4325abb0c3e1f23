"""A head for each site, and a comparison in one run, from the command to the files."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch

import fedshift
from fedshift.common.errors import UserError
from fedshift.common.privacy.protocol import MASKED
from fedshift.common.protocol.wire import unpack_all
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.experiments.compare import Comparison
from fedshift.model.predict import Predictor
from fedshift.model.withdraw import withdraw
from fedshift.report.comparison import findings
from tests.support.helpers import go_on, same, set_flags, short_run
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH, Sites

pytestmark = pytest.mark.runs
FEATURES = {"backbone": "random-conv", "backbone-width": 4, "image-size": 16, "threads": 1, "group-by": "none"}
RIDGE = FEATURES | {"scenario": "cross-silo"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Three sites with three classes. At `tinted`, two of them have each other's names."""
    root = tmp_path_factory.mktemp("swapped")
    for site in ONE_EACH:
        for digit, label in zip("012", "102" if site == "tinted" else "012", strict=True):
            shutil.copytree(demo_folder() / site / digit, root / site / label)
    return root


@pytest.fixture(scope="module")
def finished(images, tmp_path_factory):
    return short_run("fedridge", RIDGE | {"data": str(images)}, tmp_path_factory.mktemp("heads") / "run")


def accuracy(results, key="evaluation"):
    return results[key]["per_domain"]["tinted"]["accuracy"]


def share_of(label, predictions):
    return np.mean([each.label == label for each in predictions])


def test_a_sites_head_beats_the_shared_model_where_the_site_differs(finished):
    assert accuracy(finished.results) > accuracy(finished.results, "shared_evaluation") + 10


def test_a_gradient_method_gets_site_heads_too(images, tmp_path):
    results = short_run("fedavg", FEATURES | {"data": str(images)}, tmp_path / "run").results
    assert accuracy(results) > accuracy(results, "shared_evaluation") + 10


def test_the_last_step_is_scored_with_the_heads(finished):
    assert finished.results["steps"][-1]["per_domain"]["tinted"] == accuracy(finished.results)


def test_evaluate_gives_each_domain_its_sites_head(finished, images):
    with pytest.warns(UserWarning, match="own head|Left out"):
        assert fedshift.load(finished.folder).evaluate(images)["per_domain"]["tinted"]["accuracy"] == accuracy(
            finished.results
        )


def test_predict_uses_a_head_only_when_a_site_is_named(finished, images):
    shared, own = (fedshift.load(finished.folder, site=site).predict(images / "plain/0") for site in (None, "tinted"))
    assert share_of("0", shared) > share_of("0", own)


def test_an_unknown_site_is_refused(finished):
    with pytest.raises(UserError, match="no head of a site 'tintd'"):
        Predictor(finished.folder, site="tintd")


def test_an_exported_site_keeps_its_head(finished, images, tmp_path):
    assert cli("export", finished.folder, "--site", "tinted", "--folder", tmp_path / "own").exit_code == 0
    expected = fedshift.load(finished.folder, site="tinted").predict(images / "tinted")
    assert fedshift.load(tmp_path / "own").predict(images / "tinted") == expected


def test_an_exported_shared_model_has_its_own_scores(finished, tmp_path):
    assert cli("export", finished.folder, "--folder", tmp_path / "shared").exit_code == 0
    assert fedshift.load(tmp_path / "shared").results["evaluation"] == finished.results["shared_evaluation"]


def test_onnx_has_the_mixed_readout_and_the_sites_head(images, tiny_vit, tmp_path):
    settings = RIDGE | tiny_vit | {"data": str(images), "readout": "mixed", "trainable-blocks": 0}
    folder = short_run("fedridge", settings, tmp_path / "run").folder
    assert cli("export", folder, "--site", "tinted", "--onnx", tmp_path / "model.onnx").exit_code == 0
    model = fedshift.load(folder, site="tinted").model()
    x = model.preprocess(image_files(images / "tinted")[0])[None]
    x[:, :, :4] = 0
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": x.contiguous().numpy()})
    assert found == pytest.approx(model(x).softmax(1).detach().numpy(), abs=1e-3)


def test_the_balanced_head_is_that_of_pooled_training(finished, images, tmp_path):
    pooled = short_run("fedridge", RIDGE | {"data": str(images), "pooled": True}, tmp_path / "run")
    assert same(finished.weights, pooled.weights)


def test_balancing_costs_no_upload(finished, images, tmp_path):
    plain = short_run("fedridge", RIDGE | {"data": str(images), "class-weight": "none"}, tmp_path / "run")
    assert plain.results["bytes_up"] == finished.results["bytes_up"]


def test_a_withdrawal_gives_the_tuned_head_of_the_others_and_no_site_head(finished, images, tmp_path):
    others = short_run("fedridge", RIDGE | {"data": str(images), "domains": "plain,slanted"}, tmp_path / "others")
    withdraw(finished.folder, "tinted", tmp_path / "left")
    assert same(others.weights, load_tensors(tmp_path / "left/model.safetensors")[0])
    assert not (tmp_path / "left/heads").exists()


def test_a_continued_run_has_the_tuned_head_of_all_sites(finished, images, tmp_path):
    first = short_run("fedridge", RIDGE | {"data": str(images), "domains": "plain,slanted"}, tmp_path / "first")
    assert same(finished.weights, go_on(first, tmp_path / "second").weights)


def test_a_continued_run_cannot_have_other_folds(images, tmp_path):
    first = short_run("fedridge", RIDGE | {"data": str(images), "domains": "plain,slanted"}, tmp_path / "first")
    with pytest.raises(UserError, match="Set cv-folds=3 and gram-by-class=false"):
        go_on(first, tmp_path / "second", cv_folds=1)


def test_default_sites_get_the_simulations_model_and_keep_their_heads(finished, images, tmp_path):
    federation = Sites(images, tmp_path, ONE_EACH).with_defaults()
    deployed = federation.run("fedridge", RIDGE)
    (kept,) = (tmp_path / "tinted/runs").glob("*/heads/tinted.safetensors")
    assert same(finished.weights, deployed.weights)
    torch.testing.assert_close(load_tensors(kept)[0], load_tensors(finished.folder / "heads/tinted.safetensors")[0])
    assert [entry["records"] for entry in federation.sent("tinted") if entry["stage"] == "heads"] == [[]]
    assert not (deployed.folder / "heads").exists()


def test_two_real_sites_get_no_sums_of_each_other(images, tmp_path):
    received = set()
    federation = Sites(images, tmp_path, {name: [name] for name in ("plain", "tinted")}).with_defaults()
    results = federation.run("fedridge", RIDGE, alter=lambda sent: received.update(unpack_all(sent.content))).results
    assert (received, results["site_heads"]) == ({"weights"}, ["plain", "tinted"])


@pytest.mark.parametrize("method", ["fedridge", "fedavg"])
def test_a_site_that_joins_later_gets_a_head_from_its_labels(method, images, tmp_path):
    others = short_run(method, RIDGE | {"data": str(images), "domains": "plain,slanted"}, tmp_path / "run")
    few = tmp_path / "few"
    for path in [path for label in "012" for path in image_files(images / "tinted" / label)[:15]]:
        (few / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, few / path.parent.name)
    assert cli("adapt", others.folder, "--data", few, "--labelled", "--out", tmp_path / "own").exit_code == 0
    before, after = (
        json.loads(cli("evaluate", folder, "--data", images / "tinted", "--json").stdout)["overall"]
        for folder in (others.folder, tmp_path / "own")
    )
    assert after["images"] == before["images"] - 45
    assert after["accuracy"] > before["accuracy"] + 10


@pytest.fixture(scope="module")
def compared(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    assert cli("compare", "--data", images, "--folds", 3, "--out", out, *set_flags(FEATURES)).exit_code == 0
    return out


def test_a_closed_form_comparison_is_one_run(compared):
    assert [path.parent.name for path in compared.rglob("results.json")] == ["run"]


def test_the_verdict_is_about_the_personal_model_and_the_interval_that_is_shown(compared):
    found = json.loads((compared / "comparison.json").read_text())
    gaps = found["differences"]["personal - alone"]
    for site, interval in {"plain": [0.0004, 0.1], "slanted": [0.001, 0.1], "tinted": [-0.1, -0.001]}.items():
        gaps[site]["auc"]["interval"] = interval
    assert findings(found)[:3] == [
        "By AUC, the personal model cannot be told from training alone at plain.",
        "By AUC, the personal model is better than training alone at slanted.",
        "By AUC, the personal model is worse than training alone at tinted.",
    ]


@pytest.mark.parametrize("masks", [{}, {"secure-aggregation": True}])
def test_real_sites_compare_in_one_masked_run(compared, images, tmp_path, masks):
    federation = Sites(images, tmp_path, ONE_EACH).with_defaults()
    settings = FEATURES | masks | {"engine": "deployment", "sites": list(ONE_EACH)}
    found = Comparison(settings, tmp_path / "study", 3, federation.carry_out, print).run()
    simulated = json.loads((compared / "comparison.json").read_text())
    assert {record["kind"] for entry in federation.sent("plain") for record in entry["records"]} == {MASKED}
    for arm in ("alone", "federated", "personal", "unseen"):
        assert [each["accuracy"] for each in found[arm].values()] == [
            each["accuracy"] for each in simulated[arm].values()
        ]


def test_a_site_that_demands_masks_must_consent_to_its_figures(images, tmp_path):
    federation = Sites(images, tmp_path, ONE_EACH).with_defaults(secure_aggregation=True)
    settings = FEATURES | {"engine": "deployment", "sites": list(ONE_EACH), "secure-aggregation": True}
    with pytest.raises(UserError, match="does not list 'scores'"):
        Comparison(settings, tmp_path / "study", 3, federation.carry_out, print).run()
