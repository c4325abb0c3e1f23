"""Run folders that the first release wrote, of a tiny RefFiL on the demo, still open whole."""

import shutil

import pytest
from PIL import Image

import fedshift
from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.datasets.demo import demo_folder
from fedshift.report.groups import collect
from fedshift.strategies import find_method
from fedshift.testing import check_method
from tests.support.helpers import ROOT, Finished, configure, go_on
from tests.support.inputs import cli, first_release_data

pytestmark = pytest.mark.slow

RELEASED = ROOT / "tests/released"


def test_a_stopped_run_resumes_as_it_would_have_run(tmp_path):
    resumed = go_on(None, shutil.copytree(RELEASED / "stopped", tmp_path / "run"), resume=True)
    for name, tensor in Finished(RELEASED / "finished").weights.items():  # Another CPU rounds differently.
        assert resumed.weights[name].numpy() == pytest.approx(tensor.numpy(), abs=1e-3)
    assert fedshift.load(resumed.folder).config["precision"] == "fp32"


def test_a_finished_run_predicts_is_reported_and_goes_on(tmp_path):
    assert len(fedshift.load(RELEASED / "finished").predict(demo_folder() / "plain/0")) > 40
    assert [group.label for group in collect([RELEASED])[0][0].groups] == ["reffil"]
    continued = go_on(Finished(RELEASED / "finished"), tmp_path / "run", domains="tinted")
    assert list(continued.results["steps"][-1]["per_domain"]) == ["plain", "slanted", "tinted"]


def test_a_run_keeps_the_reading_and_the_pixels_that_it_began_with(tmp_path):
    """It is KD3A, whose clients' state and checkpoint have no checksums."""
    stored = shutil.copytree(RELEASED.with_name("released-reading"), tmp_path / "stored")
    data = first_release_data(stored / "data")
    assert cli("run", "--resume", "--out", stored / "stopped").exit_code == 0
    for name, tensor in Finished(stored / "finished").weights.items():
        assert Finished(stored / "stopped").weights[name].numpy() == pytest.approx(tensor.numpy(), abs=1e-3)

    Image.new("L", (8, 8)).save(black := tmp_path / "black.png")
    deep, expected = fedshift.load(stored / "finished").predict(data / "north/benign/deep-0.png", black)
    assert deep.confidence == pytest.approx(expected.confidence, abs=1e-6)


@pytest.mark.parametrize("method", ["fedprox.py:FedProx", "min_entropy.py:MinEntropy", "prior.py:Prior"])
def test_the_first_releases_examples_run_unchanged(method):
    check_method(find_method(f"{RELEASED}-methods/{method}"))


def test_a_stored_run_goes_on_under_the_value_that_a_later_option_had_for_it():
    stored = gather(None, {}, RELEASED.with_name("released-reading") / "stopped", resume=True)
    assert plan(stored, find_method).config.options.exact_sources > configure(method="kd3a").options.exact_sources
