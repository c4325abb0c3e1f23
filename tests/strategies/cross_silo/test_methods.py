"""Sites that train together, a site that is held out, and weights that stay at a site."""

import pytest
import torch

import fedshift
from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.errors import UserError
from fedshift.common.method import IncrementalMethod
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.export.onnx_file import export_onnx
from fedshift.model.predict import Predictor
from fedshift.strategies import find_method, method_references
from tests.support.helpers import ROOT, Traffic, configure, same, short_settings
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH, TWO_AND_ONE

SILOS = {"scenario": "cross-silo"}
LABELLED = [name for name in method_references() if find_method(name).scenario != "adaptation"]
NORM = "trunk.stem.0.1"


@pytest.mark.parametrize("method", [*LABELLED, f"{ROOT}/examples/fedprox.py:FedProx"])
def test_every_site_trains_in_every_round_of_one_task(run, sites, method):
    finished = run(method, SILOS)
    assert all(stage["clients"] == list(ONE_EACH) for row in finished.metrics for stage in row["stages"])
    (step,) = finished.results["steps"]
    assert step["images"] == dict.fromkeys(ONE_EACH, 5)
    assert finished.results["withheld_images"] == 0
    if method in ("reffil", "fedridge", "fedbn"):
        deployed = sites(ONE_EACH).run(method, SILOS)
        assert same(deployed.weights, finished.weights)
        assert deployed.results["steps"] == [step]


def test_a_method_with_a_row_per_task_trains_the_row_that_it_predicts_with(run):
    assert len(run("reffil", SILOS).weights["generator.task_embeddings.rows"]) == 1


class WithPresets(IncrementalMethod):
    presets = {"cpu": {"retain": "none", "lr": 0.5}}

    def local_weights(self, model):
        return ["classifier.bias"]


def test_settings_follow_the_scenario():
    assert (
        configure(method=f"{__name__}:WithPresets", hold_out="plain").as_table().items() >= {**SILOS, "lr": 0.5}.items()
    )
    for values, message in [
        ({"method": "fdac", **SILOS}, "only in adaptation"),
        ({"method": "fedavg", "clients": 3}, "does not apply to fedavg in the cross-silo"),
        ({"scenario": "incremental", "pooled": True}, "does not apply"),
        ({"scenario": "cross_silo"}, "Did you mean 'cross-silo'"),
    ]:
        with pytest.raises(UserError, match=message):
            configure(**values)


def test_a_held_out_site_never_trains_and_is_scored_on_everything(run, sites):
    finished = run("fedavg", {"hold-out": "Tinted"})
    assert same(finished.weights, run("fedavg", {"domains": "plain,slanted"}).weights)
    results, step = finished.results, finished.results["steps"][0]
    assert (results["hold_out"], step["images"]["tinted"]) == ("tinted", 24)
    assert results["unseen_accuracy"] == step["per_domain"]["tinted"]
    assert results["seen_accuracy"] == pytest.approx((step["per_domain"]["plain"] + step["per_domain"]["slanted"]) / 2)

    federation = sites(ONE_EACH)
    federation.configs["tinted"]["role"] = "target"
    deployed = federation.run("fedavg", {"hold-out": "tinted"})
    assert same(finished.weights, deployed.weights)
    assert deployed.results["steps"] == [step]
    assert "train" not in {entry["stage"] for entry in federation.sent("tinted")}
    for settings, message in [
        ({"hold-out": "tint"}, "'tinted'"),
        ({"hold-out": "plain", "domains": "plain"}, "train on"),
    ]:
        with pytest.raises(UserError, match=message):
            run("fedavg", settings)
        with pytest.raises(UserError, match=message):
            federation.run("fedavg", settings, out="other")


def test_a_real_site_is_one_client_and_can_be_held_out_by_either_name(sites):
    federation = sites(TWO_AND_ONE)
    for hold_out, clients, images in [("a", ["b"], [24, 5, 24]), ("tinted", ["a", "b"], [5, 5, 24])]:
        finished = federation.run("fedavg", {"hold-out": hold_out}, out=f"without-{hold_out}")
        assert finished.metrics[0]["stages"][0]["clients"] == clients
        assert list(finished.results["steps"][0]["images"].values()) == images


def test_fedavg_is_the_mean_by_images(run, own_digits):
    for path in image_files(own_digits / "plain")[::2]:
        path.unlink()
    finished = run("fedavg", {"data": str(own_digits), "rounds": 1}, intercept=(traffic := Traffic()))
    uploads = [traffic.of(client=name)[0][2]["weights"]["head.weight"] for name in ONE_EACH]
    torch.testing.assert_close(
        finished.weights["head.weight"], (9 * uploads[0] + 19 * uploads[1] + 19 * uploads[2]) / 47
    )


def own_weights(finished, site):
    return load_tensors(finished.folder / f"site-weights/{site}.safetensors")[0]


@pytest.mark.system
def test_fedbn_is_scored_with_each_sites_own_statistics(run):
    settings = {"dataset": "demo", "data": None, "rounds": 4, "backbone-width": 8, "remeasure": False}
    finished = run("fedbn", settings, intercept=(traffic := Traffic()))
    assert not [
        key for _, *ways in traffic for way in ways for key in way["weights"] if NORM in key or "running" in key
    ]
    site = SimulatedRuntime(configure(**short_settings("fedbn", settings)))

    def accuracy(domain, statistics_of):
        rows = site.population[domain].scored[0][domain]
        paths = [image_files(demo_folder() / domain)[row] for row in rows]
        predicted = fedshift.load(finished.folder, site=statistics_of).predict(*paths)
        return 100 * sum(each.label == each.path.parent.name for each in predicted) / len(paths)

    scored = finished.results["steps"][0]["per_domain"]
    assert scored == pytest.approx({name: accuracy(name, name) for name in scored})
    assert all(accuracy("grainy", other) != scored["grainy"] for other in ("plain", "slanted", "tinted"))


def test_fedbn_on_one_site_is_plain_training(run):
    """So its own weights outlast each round, and are trained."""
    alone = run("fedbn", {"domains": "plain", "remeasure": False})
    assert same(run("fedavg", {"domains": "plain"}).weights, alone.weights | own_weights(alone, "plain"))


@pytest.mark.parametrize("settings", [{"hold-out": "tinted", "remeasure": False}, {}])
def test_a_site_measures_its_own_statistics_if_it_is_unseen_or_told_to(run, digits, settings):
    finished = run("fedbn", settings)
    own = own_weights(finished, "tinted")
    site = SimulatedRuntime(configure(**short_settings("fedbn", {"data": str(digits), **settings})))
    (batch,) = site.images(
        site.population["tinted"].train[0] or site.population["tinted"].scored[0], labelled=False
    ).in_order()
    first = site.fresh_model().trunk.stem[0][0]
    first.weight.data = finished.weights["trunk.stem.0.0.weight"]
    torch.testing.assert_close(own[f"{NORM}.running_mean"], first(batch.x).mean((0, 2, 3)))
    assert own[f"{NORM}.weight"].eq(1).all() == ("hold-out" in settings)


def test_predict_and_export_take_a_sites_own_model(run, sites, digits, tmp_path):
    simulated, federation = run("fedbn"), sites(ONE_EACH)
    deployed, paths = federation.run("fedbn"), image_files(digits / "tinted")
    (kept,) = (federation.folder / "tinted").glob("runs/*")
    expected = Predictor(simulated.folder, site="tinted").probabilities(paths)
    assert torch.equal(Predictor(kept, site="tinted").probabilities(paths), expected)
    assert not torch.equal(Predictor(simulated.folder, site="plain").probabilities(paths), expected)
    assert export_onnx(simulated.folder, tmp_path / "model.onnx", site="tinted") < 1e-4
    assert "name one with --site" in cli("predict", simulated.folder, paths[0]).stderr
    assert "never left the sites" in cli("predict", deployed.folder, paths[0], "--site", "plain").stderr


def test_local_weights_serve_the_incremental_scenario_too(run):
    finished = run(f"{__name__}:WithPresets", {"lr": 0.03})
    biases = [own_weights(finished, f"client-000{number}")["classifier.bias"] for number in range(2)]
    assert "classifier.bias" not in finished.weights
    assert not torch.equal(*biases)


def test_fedbn_needs_batchnorm(run, tiny_vit):
    with pytest.raises(UserError, match="needs BatchNorm"):
        run("fedbn", tiny_vit)


def test_reports_have_a_column_for_each_site_and_for_each_that_was_held_out(run, tmp_path):
    together = [run("fedavg", {"seed": seed}).results["steps"][0]["per_domain"]["plain"] for seed in (0, 1)]
    unseen = [run("fedbn", {"hold-out": name}).results["unseen_accuracy"] for name in ("plain", "tinted")]
    printed = cli("report", tmp_path, "--html", tmp_path / "report.html").stdout
    assert f"{sum(together) / 2:.2f} ±" in printed
    assert f"{unseen[0]:.2f}  {unseen[1]:.2f}" in " ".join(printed.split()).replace(" ", "  ")
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()
