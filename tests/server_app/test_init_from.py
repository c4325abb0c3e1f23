"""Teaching new domains to a finished run."""

import shutil

import pytest
import torch

from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.common.errors import UserError
from fedshift.common.method import Client, IncrementalMethod
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.launch.engines.inline import InlineGrid
from fedshift.model.predict import Predictor
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method, method_references
from tests.support.helpers import ROOT, Finished, Traffic, go_on, raising_in_round, same

INCREMENTAL = [name for name in method_references() if find_method(name).scenario == "incremental"]
RIDGE = {"backbone": "random-conv"}


def only(digits, folder, *domains):
    for domain in domains:
        shutil.copytree(digits / domain, folder / domain)
    return str(folder)


def test_two_tasks_and_two_more_give_the_head_of_four(run, tmp_path):
    demo, settings = demo_folder(), RIDGE | {"clients": 12, "min-shard": 20}
    whole = run("fedridge", settings | {"data": str(demo), "domains": "plain,slanted,grainy,tinted"})
    first = run("fedridge", settings | {"data": only(demo, tmp_path / "old", "plain", "slanted")})
    shutil.rmtree(tmp_path / "old")
    second = go_on(first, tmp_path / "second", data=only(demo, tmp_path / "new", "grainy", "tinted"))
    assert (second.folder / "model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
    assert second.results["withheld_images"] == whole.results["withheld_images"] > 0
    assert second.results["domains"] == whole.results["domains"]
    assert list(second.results["steps"][-1]["per_domain"]) == ["grainy", "tinted"]


@pytest.mark.parametrize("method", INCREMENTAL)
def test_every_method_goes_on_twice_and_predicts(run, digits, tmp_path, method):
    first = run(method, {"domains": "plain", "rounds": 1})
    second = go_on(first, tmp_path / "second", data=only(digits, tmp_path / "b", "slanted"))
    third = go_on(second, tmp_path / "third", data=only(digits, tmp_path / "c", "tinted"))
    assert [step["domain"] for step in third.results["steps"]] == ["plain", "slanted", "tinted"]
    assert third.results["forgetting"] is None
    assert third.results["dropped_replies"] == 0
    shutil.rmtree(second.folder)
    assert len(Predictor(third.folder).predict(image_files(digits)[:3])) == 3


def test_reffil_keeps_its_prompts_and_task_embeddings(run, tmp_path):
    run("reffil", intercept=(unbroken := Traffic()))
    first = run("reffil", {"domains": "plain,slanted"}, intercept=(before := Traffic()))
    go_on(first, tmp_path / "second", grid={"intercept": (after := Traffic())})
    down, table = after[0][1], "generator.task_embeddings.rows"
    assert torch.equal(down["weights"][table], first.weights[table][[0, 1, 1]])
    assert down["weights"]["generator.task_embeddings.newest"] == 2
    assert same({name: t for name, t in first.weights.items() if "task_embeddings" not in name}, down["weights"])
    assert set(down["bank"]["classes"].tolist()) == {0, 1, 2, 3}
    assert not same(down["bank"], before[-1][1]["bank"])  # It has the last round's prompts too.
    assert {config["client"] for config, *_ in after} <= {config["client"] for config, *_ in unbroken}


def test_earlier_domains_are_scored_while_their_test_images_are_known(run, own_digits, tmp_path):
    settings = RIDGE | {"data": str(own_digits)}
    first = run("fedridge", settings | {"domains": "plain,slanted"})
    assert go_on(first, tmp_path / "all").results["steps"] == run("fedridge", settings).results["steps"]
    image_files(own_digits / "plain")[0].unlink()
    (own_digits / "slanted").rename(tmp_path / "test")
    (own_digits / "slanted").mkdir()
    (tmp_path / "test").rename(own_digits / "slanted" / "test")
    assert go_on(first, tmp_path / "some").results["steps"][-1]["images"] == {"slanted": 24, "tinted": 5}


def test_a_continued_run_resumes_and_repeats(run, tmp_path):
    interrupt = raising_in_round(2, KeyboardInterrupt)
    first = run("fedlwf", {"domains": "plain"})
    unbroken = go_on(first, tmp_path / "unbroken")
    serve(
        InlineGrid(),
        plan(gather(unbroken.folder / "config.toml", {}, tmp_path / "again", False), find_method),
        Observer(),
    )
    with pytest.raises(KeyboardInterrupt):
        go_on(first, tmp_path / "broken", grid={"intercept": interrupt})
    shutil.rmtree(first.folder)
    assert same(unbroken.weights, go_on(None, tmp_path / "broken", resume=True).weights)
    assert same(unbroken.weights, Finished(tmp_path / "again").weights)


class Counting(IncrementalMethod):
    class client(Client):
        def train(self):
            self.state["turns"] = {"n": self.state.get("turns", {"n": torch.tensor(0)})["n"] + 1}
            self.model.classifier.bias.data.fill_(self.state["turns"]["n"])
            return self.update()


def test_clients_keep_their_own_state(run, tmp_path):
    first = run(
        f"{ROOT}/tests/server_app/test_init_from.py:Counting", {"domains": "plain", "transition": 1, "new-clients": 0}
    )
    assert go_on(first, tmp_path / "second").weights["classifier.bias"].unique() == 6


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"method": "reffil"}, "used fedridge"),
        ({"seed": "1"}, "keeps its seed"),
        ({"epsilon": "1"}, "keeps its epsilon, which was none"),
        ({"folds": "3"}, "keeps its folds, which was none"),
        ({"expansion": 8}, "another network"),
        ({"domains": "plain"}, "no new domain"),
        ({"init-from": "/nowhere"}, "not a run folder"),
    ],
)
def test_what_cannot_go_on_is_explained(run, tmp_path, values, message):
    with pytest.raises(UserError, match=message):
        go_on(run("fedridge", RIDGE | {"domains": "plain"}), tmp_path / "second", **values)
    assert not (tmp_path / "second" / "config.toml").exists()


def test_a_new_domain_may_lack_classes(run, own_digits, tmp_path):
    first = run("fedridge", RIDGE | {"domains": "plain"})
    shutil.rmtree(own_digits / "slanted" / "0")
    assert go_on(first, tmp_path / "a", data=str(own_digits), domains="slanted").results["classes"] == list("0123")
