"""Classes that arrive with new domains, within one run and through --init-from."""

import shutil

import pytest
import torch
from torch import nn

import fedshift
from fedshift.common.config.request import gather
from fedshift.common.errors import UserError
from fedshift.common.method import IncrementalMethod
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_groups
from fedshift.model.predict import Predictor
from fedshift.strategies import find_method, method_references
from tests.support.helpers import Finished, Traffic, go_on, raising_in_round, same
from tests.support.sites import ONE_EACH

SUPERVISED = [name for name in method_references() if find_method(name).scenario != "adaptation"]
RIDGE = {"backbone": "random-conv", "min-shard": 0}


@pytest.fixture
def growing(own_digits):
    """The first domain lacks the classes 0 and 2, and the second the class 0."""
    for lacking in ("plain/0", "plain/2", "slanted/0"):
        shutil.rmtree(own_digits / lacking)
    return {"data": str(own_digits)}


@pytest.mark.parametrize("method", SUPERVISED)
def test_every_method_learns_new_classes_within_a_run_and_after_it(run, growing, tmp_path, method):
    settings = growing | {"scenario": "incremental", "rounds": 1, "clients": 2, "clients-per-round": 2}
    first = run(method, settings | {"domains": "plain,slanted"})
    assert (first.results["classes"], first.results["class_tasks"]) == (["1", "2", "3"], [0, 1, 0])
    second = go_on(first, tmp_path / "second", grid={"intercept": (traffic := Traffic())})
    assert (second.results["classes"], second.results["class_tasks"]) == (["1", "2", "3", "0"], [0, 1, 0, 2])
    assert second.results["dropped_replies"] == 0
    assert len(second.results["evaluation"]["overall"]["confusion"]) == 4
    assert {"old_classes_accuracy", "new_classes_accuracy"} <= second.results["steps"][-1].keys()
    for name, tensor in traffic[0][1].get("weights", {}).items():
        if name.startswith(("classifier.", "head.")):
            assert torch.equal(tensor[:3], first.weights[name])
            assert len(tensor) == 4


class Stubborn(IncrementalMethod):
    """It declares no axes, and answers with its first class if it may."""

    def build_model(self, trunk, setup):
        head = nn.Linear(trunk.width, len(setup.classes))
        head.bias.data[0] = 1000
        return nn.Sequential(trunk, head.requires_grad_(False))


def test_a_class_is_never_predicted_before_it_arrives(run, growing, tmp_path):
    method, settings = f"{__file__}:Stubborn", growing | {"rounds": 1, "test-fraction": 0.5, "clients": 2}
    settings |= {"clients-per-round": 2}
    steps = run(method, settings).results["steps"]
    assert steps[0]["pooled_accuracy"] == 50
    assert steps[2]["old_classes_accuracy"] == 0
    assert steps[2]["new_classes_accuracy"] == 100
    assert run(method, settings | {"growing-classes": False}).results["steps"][0]["pooled_accuracy"] == 0

    awaiting = run(method, settings | {"domains": "plain", "classes": "0,1,3"})
    assert "0" not in {row.label for row in fedshift.load(awaiting.folder).predict(growing["data"])}
    with pytest.raises(UserError, match="must declare its `class_axes`"):
        go_on(run(method, settings | {"domains": "plain"}), tmp_path / "second")


def test_a_stored_run_whose_domains_lack_classes_resumes_as_it_began(run, growing):
    interrupt = raising_in_round(2, KeyboardInterrupt)
    settings = growing | {"growing-classes": False}
    unbroken = run("finetune", settings)
    with pytest.raises(KeyboardInterrupt):
        run("finetune", settings, out=(folder := unbroken.folder.with_name("stored")), intercept=interrupt)
    config = RunFolder(folder).config
    config.write_text(config.read_text().replace("growing-classes = false\n", "").replace("version = 2", "version = 1"))
    assert same(unbroken.weights, go_on(None, folder, resume=True).weights)
    assert not same(unbroken.weights, run("finetune", growing).weights)


@pytest.mark.parametrize("class_weight", ["none", "balanced"])
def test_the_closed_form_head_is_the_same_however_the_classes_came(run, growing, tmp_path, class_weight):
    settings = growing | RIDGE | {"class-weight": class_weight}
    whole = run("fedridge", settings)
    continued = go_on(run("fedridge", settings | {"domains": "plain"}), tmp_path / "second")
    order = [continued.results["classes"].index(name) for name in whole.results["classes"]]
    assert order == [2, 0, 3, 1]
    torch.testing.assert_close(continued.weights["head.weight"][order], whole.weights["head.weight"])
    assert continued.results["steps"] == whole.results["steps"]


def test_nothing_holds_or_teaches_a_new_class(run, growing, tmp_path):
    go_on(run("fedewc", growing | {"domains": "plain"}), tmp_path / "b", grid={"intercept": (traffic := Traffic())})
    fisher = traffic[0][1]["fisher"]["classifier.weight"]
    assert fisher[:2].any()
    assert not fisher[2:].any()


def test_a_benchmarks_classes_are_dealt_out(run):
    finished = run("fedridge", RIDGE | {"deal-classes": True})
    assert finished.results["class_tasks"] == [0, 0, 1, 2]
    assert finished.results["unused_images"] == 0
    statistics = load_groups(finished.folder / "checkpoint.safetensors")[0]["state/statistics"]
    assert statistics["counts"].sum() == 9 + 14 + 19


def test_a_new_class_that_looks_like_a_typing_error_stops_the_run(run, own_digits, tmp_path):
    for domain, name in (("plain", "malignant"), ("slanted", "malignent")):
        (own_digits / domain / "3").rename(own_digits / domain / name)
    first = run("fedridge", RIDGE | {"data": str(own_digits), "domains": "plain"})
    with pytest.raises(UserError, match="'malignant' and 'malignent' would be two classes"):
        go_on(first, tmp_path / "b", domains="slanted")


@pytest.mark.parametrize("method", ["fedridge", "reffil"])
def test_sites_that_trained_together_learn_a_third_with_a_new_class(sites, method):
    federation = sites(ONE_EACH).with_keys()
    for name in ("plain", "slanted"):
        shutil.rmtree(federation.data[name] / name / "1")
    first = federation.run(method, {"scenario": "cross-silo", "sites": "plain,slanted"})
    asked = {"init-from": str(first.folder), "engine": "deployment", "sites": list(ONE_EACH)}
    federation.carry_out(gather(None, asked, federation.folder / "second", False))
    results = Finished(federation.folder / "second").results
    assert results["classes"] == ["0", "2", "3", "1"]
    assert [s["domain"] for s in results["steps"]] == [
        "slanted",
        "tinted",
    ]
    assert list(results["evaluation"]["per_site"]) == list(ONE_EACH)
    (kept,) = (federation.folder / "plain/runs").glob("second-*")
    assert Predictor(kept).classes == ("0", "2", "3", "1")
