"""Run folders that the first release wrote, of a tiny RefFiL on the demo, still open whole."""

import shutil

import pytest
from helpers import ROOT, Finished
from inputs import cli, first_release_data
from PIL import Image
from test_init_from import go_on

import fedshift
from fedshift.datasets.demo import demo_folder
from fedshift.report.groups import collect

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
