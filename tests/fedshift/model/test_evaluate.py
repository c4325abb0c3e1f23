"""`fedshift evaluate` knows the training images by their content, and leaves them out."""

import json
import shutil

from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.adapt import adapt
from fedshift.model.withdraw import withdraw
from tests.support.helpers import go_on
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH

RIDGE = {"backbone": "random-conv", "min-shard": 0}
TOGETHER = RIDGE | {"scenario": "cross-silo"}
ALL, HELD_OUT = 24, 5  # images of a domain


def scored(folder, data, *more):
    """How many images of each domain."""
    result = cli("evaluate", folder, "--data", data, "--json", *more)
    assert result.exit_code == 0, result.stderr
    return {name: scores["images"] for name, scores in json.loads(result.stdout)["per_domain"].items()}


def test_on_the_runs_own_data_it_gives_the_runs_own_scores(run, digits):
    finished = run("fedridge", TOGETHER)
    result = cli("evaluate", finished.folder, "--data", digits, "--json")
    assert json.loads(result.stdout)["overall"]["confusion"] == finished.results["evaluation"]["overall"]["confusion"]
    assert "Left out 57 images that the model was trained on" in result.stderr


def test_training_images_are_scored_when_asked_for(run, digits):
    folder = run("fedridge", TOGETHER).folder
    assert set(scored(folder, digits, "--set", "include-trained=true").values()) == {ALL}


def test_a_copy_under_other_names_is_known(run, digits, tmp_path):
    for number, path in enumerate(image_files(digits / "plain")):
        (folder := tmp_path / "copy/clinic" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"scan-{number}.png")
    assert scored(run("fedridge", TOGETHER).folder, tmp_path / "copy") == {"clinic": HELD_OUT}


def test_nothing_but_training_images_is_an_error(run, own_digits):
    folder = run("fedridge-adapt", RIDGE).folder
    shutil.rmtree(own_digits / "tinted")
    assert "trained on every one of these images" in cli("evaluate", folder, "--data", own_digits).stderr


def test_a_withdrawn_model_has_forgotten_only_the_site_that_left(run, digits, tmp_path):
    withdraw(run("fedridge", TOGETHER).folder, "slanted", tmp_path / "left")
    assert scored(tmp_path / "left", digits) == {"plain": HELD_OUT, "slanted": ALL, "tinted": HELD_OUT}


def test_a_continued_model_knows_the_images_of_the_run_before(run, digits, tmp_path):
    first = run("fedridge", RIDGE | {"domains": "plain"})
    continued = go_on(first, tmp_path / "continued", domains="plain,slanted")
    assert scored(continued.folder, digits) == {"plain": HELD_OUT, "slanted": HELD_OUT, "tinted": ALL}


def test_an_adapted_model_knows_its_sources_and_is_scored_on_all_of_its_target(run, digits, tmp_path):
    adapt(run("fedridge", TOGETHER | {"domains": "plain,slanted"}).folder, digits / "tinted", tmp_path / "new", {})
    assert scored(tmp_path / "new", digits) == {"plain": HELD_OUT, "slanted": HELD_OUT, "tinted": ALL}


def test_a_real_sites_model_knows_the_sites_own_images_and_the_server_learns_none(sites):
    federation = sites(ONE_EACH)
    finished = federation.run("fedridge", TOGETHER)
    (delivered,) = (federation.folder / "plain/runs").iterdir()
    assert scored(delivered, federation.data["plain"]) == {"plain": HELD_OUT}
    assert not (finished.folder / "trained.safetensors").exists()
