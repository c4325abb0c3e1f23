"""A study from end to end: scores, rare classes, calibration, `evaluate` and `compare`."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.linear_model import Ridge

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.errors import UserError
from fedshift.common.evaluation.positive_class import positive_class
from fedshift.common.method import Images
from fedshift.common.protocol.wire import pack, unpack
from fedshift.datasets.folders.class_folders import image_files
from fedshift.experiments.compare import Comparison
from fedshift.model.predict import Predictor
from fedshift.server_app.evaluation.final_scores import check_threshold
from tests.support.helpers import configure, set_flags, short_settings
from tests.support.inputs import cli, lesions, put
from tests.support.scores import assert_agrees
from tests.support.sites import ONE_EACH, TWO_AND_ONE

RIDGE = {"backbone": "random-conv", "backbone-width": 8, "image-size": 32, "scenario": "cross-silo"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return lesions(tmp_path_factory.mktemp("study"), 30, sites=("north", "south"), signal=25)


def predicted(run, data, file):
    result = cli("predict", run, data, "--probabilities", "--csv", file)
    with file.open() as opened:
        rows = list(csv.DictReader(opened))
    names = [key for key in rows[0] if key.startswith("p_")]
    counts = ", ".join(f"{name[2:]} {sum(row['label'] == name[2:] for row in rows)}" for name in names)
    assert result.stderr.endswith(f"Predicted: {counts}\n")
    return rows, np.array([[float(row[name]) for name in names] for row in rows])


def test_a_runs_scores_are_those_of_its_predictions_and_of_evaluate(run, digits, tmp_path):
    finished = run("pl", {"calibration": 0.3})
    rows, probabilities = predicted(finished.folder, digits / "tinted", tmp_path / "p.csv")
    evaluation = finished.results["evaluation"]
    assert_agrees(evaluation["overall"], probabilities, np.array([int(Path(row["path"]).parent.name) for row in rows]))
    assert evaluation["overall"]["accuracy"] == finished.results["target_accuracy"]
    assert "per_site" not in evaluation
    again = json.loads(cli("evaluate", finished.folder, "--data", digits, "--json").stdout)
    assert list(again["per_domain"]) == ["tinted"]
    for key in ("confusion", "auc", "intervals"):
        assert again["per_domain"]["tinted"][key] == evaluation["overall"][key]


def exact_part(by_site):
    """A real site has resamples of its own, and sends coarse probabilities."""
    keys = ("images", "groups", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "confusion")
    return {site: {key: scores[key] for key in keys} for site, scores in by_site.items()}


@pytest.mark.parametrize(("method", "settings"), [("fedridge", RIDGE), ("pl", {}), ("fedbn", {})])
def test_real_sites_give_the_simulations_scores(run, sites, method, settings):
    settings = settings | {"calibration": 0.3}
    deployed, simulated = sites(ONE_EACH).run(method, settings).results, run(method, settings).results
    assert exact_part(deployed["evaluation"]["per_site"]) == exact_part(simulated["evaluation"]["per_domain"])
    assert exact_part({"": deployed["evaluation"]["overall"]}) == exact_part({"": simulated["evaluation"]["overall"]})
    assert deployed["calibration"]["scale"] == pytest.approx(simulated["calibration"]["scale"], rel=0.5)


def test_a_site_sends_as_much_for_few_images_as_for_many_and_no_groups_name(sites):
    federation = sites(TWO_AND_ONE)
    for path in image_files(federation.data["b"]):
        (patient := path.parent / f"secret{path.stem}").mkdir()
        path.rename(patient / path.name)
    federation.configs["b"] |= {"group-by": "folder", "layout": "domain/class"}
    results = federation.run("fedavg", {"hold-out": "tinted"}).results
    assert {site: each["images"] for site, each in results["evaluation"]["per_site"].items()} == {"a": 29, "b": 4}
    few, many = next(entry["records"] for entry in federation.sent("a") if entry["stage"] == "score")
    assert few["shapes"] == many["shapes"]
    assert "secret" not in json.dumps(federation.sent("b"))


def test_impossible_counts_are_left_out_and_named(sites):
    def inflate(message, reply):
        if "counts/plain" in reply.content:
            record = unpack(reply.content["counts/plain"])
            reply.content["counts/plain"] = pack(record | {"ranks": 2 * record["ranks"]})
        return reply

    evaluation = sites(ONE_EACH).run("fedavg", intercept=inflate).results["evaluation"]
    assert (list(evaluation["unscored_sites"]), evaluation["overall"]["images"]) == (["plain"], 10)


def test_a_run_warns_of_a_class_that_it_never_finds(run, own_digits):
    for path in image_files(own_digits / "plain/3") + image_files(own_digits / "slanted/3")[1:]:
        path.unlink()
    unbalanced = {"ridge": 1000, "class-weight": "none"}
    finished = run("fedridge", RIDGE | unbalanced | {"data": str(own_digits), "hold-out": "tinted"})
    assert any(warning.startswith("At tinted, the model never finds") for warning in finished.results["warnings"])
    printed = cli("run", "--resume", "--out", finished.folder, "--engine", "inline").stdout
    assert printed.count("Warning: At tinted, the model never finds") == 1
    assert "sensitivity, 3" in printed


def test_balanced_training_draws_every_class_equally_often():
    labels = torch.tensor([0] * 90 + [1] * 10)
    images = Images(lambda index, augmented: index, 100, labels, balanced=True)
    drawn = torch.cat([batch.index for batch in images.subset(torch.arange(100)).shuffled(10, epochs=1)])
    assert labels[drawn].bincount().tolist() == [50, 50]
    assert len(drawn.unique()) == 60


def test_the_head_from_a_gram_matrix_for_each_class_is_that_of_pooled_weighted_training(run, sites, own_digits):
    federation = sites(ONE_EACH)
    for root in (own_digits, *federation.data.values()):
        for path in [*sorted(root.glob("plain/0/*")), *sorted(root.glob("tinted/[01]/*"))[2:]]:
            path.unlink()
    settings = RIDGE | {"data": str(own_digits), "gram-by-class": True, "ridge": 0.5}
    weights = run("fedridge", settings).weights
    site = SimulatedRuntime(configure(**short_settings("fedridge", settings | {"pooled": True})))
    (holdings,), model = site.population.values(), site.fresh_model()
    images = site.images(holdings.train[0], labelled=True)
    x, y = images.outputs(model, model.features).numpy(), images.labels.numpy()
    each = len(y) / 4 / np.bincount(y)[y]
    variance = np.average(((x - np.average(x, 0, each)) ** 2).sum(1), weights=each)
    oracle = Ridge(alpha=0.5 * variance).fit(x, np.eye(4)[y], sample_weight=each)
    assert weights["head.weight"].numpy() == pytest.approx(oracle.coef_, abs=1e-4)
    assert len(set(each)) > 1
    assert torch.equal(
        federation.run("fedridge", settings | {"data": None}).weights["head.weight"], weights["head.weight"]
    )


def test_a_threshold_is_kept_in_the_model_and_its_onnx_file(run, study, tmp_path):
    finished = run("fedridge", RIDGE | {"data": str(study), "sensitivity": 1, "positive-class": "Benign"})
    rows, probabilities = predicted(finished.folder, study, tmp_path / "p.csv")
    assert cli("export", finished.folder, "--onnx", tmp_path / "m.onnx").exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    described = json.loads(session.get_modelmeta().custom_metadata_map["fedshift"])
    is_benign = probabilities[:, 0] >= described["threshold"]
    assert described["positive_class"] == "benign"
    assert is_benign.tolist() == [row["label"] == "benign" for row in rows]
    assert (is_benign != (probabilities[:, 0] >= 0.5)).any()

    site = SimulatedRuntime(configure(**finished_settings(study)))
    pixels = np.concatenate(
        [site.corpus.domains[name].pixels.take(h.calibration[name]) for name, h in site.population.items()]
    )
    labels = np.concatenate(
        [site.corpus.domains[name].labels[h.calibration[name]] for name, h in site.population.items()]
    )
    (found,) = session.run(None, {"images": (pixels / np.float32(255)).transpose(0, 3, 1, 2)})
    assert found[labels == 0, 0].min() == pytest.approx(described["threshold"], abs=0.01)
    with pytest.raises(UserError, match="needs two classes"):
        run("fedavg", {"sensitivity": 0.9})


def finished_settings(study):
    return short_settings("fedridge", RIDGE | {"data": str(study), "sensitivity": 1})


@pytest.mark.parametrize(
    ("classes", "disease"),
    [(("NORMAL", "PNEUMONIA"), 1), (("glaucoma", "no_glaucoma"), 0), (("0", "1"), 1), (("cancer", "other"), 0)],
)
def test_a_sensitivity_is_for_the_disease_however_common_it_is(classes, disease):
    assert positive_class(configure(sensitivity=0.9).settings, classes) == disease


@pytest.mark.parametrize("classes", [("nevus", "melanoma"), ("normal", "benign"), ("nodule", "cyst")])
def test_where_the_names_do_not_tell_the_disease_the_run_asks(classes):
    with pytest.raises(UserError, match="positive-class=NAME"):
        check_threshold(configure(sensitivity=0.9).settings, classes)


def test_evaluate_explains_data_that_does_not_fit(run, own_digits):
    finished = run("fedbn", {"domains": "plain,slanted"})
    result = cli("evaluate", finished.folder, "--data", own_digits)
    assert "no weights of a site 'tinted', so it is scored as an unseen site" in result.stderr
    assert "AUC" in result.stdout
    assert (
        "no images in the split 'test'"
        in cli("evaluate", finished.folder, "--data", own_digits, "--split", "test").stderr
    )
    (own_digits / "plain/3").rename(own_digits / "plain/cat")
    assert "The model has no class 'cat'" in cli("evaluate", finished.folder, "--data", own_digits).stderr


@pytest.mark.runs
def test_compare_by_separate_runs_scores_the_same_images_and_resumes(study, tmp_path):
    settings = {key: value for key, value in RIDGE.items() if key != "scenario"} | {"threads": 1}
    (tmp_path / "out/fold-1").mkdir(parents=True)  # as if such a comparison had begun
    words = ["compare", "--data", study, "--folds", 2, "--out", tmp_path / "out", *set_flags(settings)]
    assert cli(*words, "--stop-after", 1).exit_code == 0
    (tmp_path / "out/fold-1/alone-north/results.json").unlink()
    printed = cli(*words).stdout
    assert printed.count("(done)") == 5
    assert "personal − alone" in printed
    found = json.loads((tmp_path / "out/comparison.json").read_text())
    assert {
        found[arm][site]["images"] for arm in ("alone", "federated", "pooled", "unseen") for site in found[arm]
    } == {90}
    assert found["pooled"] == found["federated"] != found["alone"]
    gap = found["differences"]["federated - alone"]["north"]["auc"]
    assert gap["difference"] == pytest.approx(found["federated"]["north"]["auc"] - found["alone"]["north"]["auc"])
    assert found["differences"]["federated - pooled"]["north"]["auc"]["interval"] == [0, 0]
    models = [Predictor(tmp_path / f"out/fold-2/{name}").model.head.weight for name in ("alone-south", "unseen-north")]
    assert torch.equal(*models)
    assert cli(*words, "--stop-after", 1).exit_code == 0
    assert json.loads((tmp_path / "out/comparison.json").read_text()) == found
    assert "settings that it began with" in cli(*words, "--set", "ridge=3").stderr
    assert "neither empty" in cli("compare", "--data", study, "--out", study.parent).stderr


@pytest.mark.runs
def test_a_comparison_does_not_go_on_with_files_that_were_added_since(own_digits, tmp_path):
    words = ["compare", "--data", own_digits, "--domains", "plain,tinted", "--folds", 2, "--out", tmp_path / "out"]
    words += set_flags({"backbone-width": 4, "image-size": 16, "threads": 1})
    assert cli(*words, "--stop-after", 1).exit_code == 0
    put(own_digits, "plain/0/new.png")
    assert "have changed" in cli(*words).stderr
    assert json.loads((tmp_path / "out/comparison.json").read_text())["folds_done"] == 1


def test_separate_runs_at_two_real_sites_give_the_comparison_of_one_simulated_run(sites, digits, tmp_path):
    federation = sites({name: ONE_EACH[name] for name in ("plain", "tinted")})
    settings = {key: value for key, value in RIDGE.items() if key != "scenario"} | {"threads": 1, "cv-folds": 1}
    cli(
        "compare",
        "--data",
        digits,
        "--domains",
        "plain,tinted",
        "--folds",
        2,
        "--out",
        tmp_path / "a",
        *set_flags(settings),
    )
    deployed = settings | {"engine": "deployment", "sites": ["plain", "tinted"]}
    Comparison(deployed, tmp_path / "b", 2, federation.carry_out, print).run()
    simulated, found = (json.loads((tmp_path / name / "comparison.json").read_text()) for name in "ab")
    assert found["pooled"] == {}
    for arm in ("alone", "federated", "unseen"):
        assert exact_part(found[arm]) == exact_part(simulated[arm])
