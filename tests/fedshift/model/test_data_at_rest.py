"""What stays on a disk, what may be handed on, and whose code a stored run may use."""

import shutil
import sys
import tarfile

import pytest

from fedshift.common.storage import cache
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from tests.support.helpers import ROOT
from tests.support.inputs import cli, corpus

RIDGE = {"backbone": "random-conv", "scenario": "cross-silo"}


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_next_sweep", 0)
    return tmp_path / "cache"


def cached_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_erased_image_leaves_the_cache_when_its_folder_is_next_read(own_digits, own_cache, monkeypatch):
    pixels = corpus(own_digits).domains["plain"].pixels.images[0].tobytes()
    assert pixels in cached_bytes(own_cache)
    image_files(own_digits / "plain")[0].unlink()
    monkeypatch.setattr(cache, "_next_sweep", 0)
    corpus(own_digits)
    assert pixels not in cached_bytes(own_cache)


@pytest.mark.runs
def test_all_that_was_made_from_an_archive_goes_with_it(run, digits, tiny_vit, tmp_path, own_cache):
    with tarfile.open(archive := tmp_path / "images.tar", "w") as file:
        file.add(digits, "images")
    run("fedridge", {"data": str(archive), "scenario": "cross-silo", "backbone": tiny_vit["backbone"], "expansion": 0})
    cache.remove_outdated()
    assert {entry.folder.parent.name.partition("-")[0] for entry in cache.entries()} == {
        "archives",
        "pixels",
        "features",
    }
    archive.unlink()
    cache.prune(unused_for=float("inf"))
    assert [file for entry in cache.entries() for file in entry.files()] == []


def test_a_full_cache_loses_what_was_used_longest_ago(own_digits, own_cache):
    corpus(own_digits)
    *_, newest = sorted(cache.entries(), key=cache.Entry.last_used)
    cache.shrink_to(newest.size())
    assert cache.entries() == [newest]


@pytest.mark.runs
def test_an_exported_folder_has_no_name_of_a_file_and_no_sums_and_every_command_opens_it(run, digits, tmp_path):
    finished, out = run("fedridge", RIDGE), tmp_path / "handed-on"
    assert cli("export", finished.folder, "--folder", out).exit_code == 0
    assert {path.name for path in out.glob("[!.]*")} <= {
        "config.toml",
        "results.json",
        "model.safetensors",
        "frozen.safetensors",
    }
    assert str(digits.parent).encode() not in cached_bytes(out)
    images = image_files(digits)
    assert Predictor(out).predict(images) == Predictor(finished.folder).predict(images)
    for words in (
        ["record", out],
        ["evaluate", out, "--data", digits],
        ["export", out, "--folder", tmp_path / "again"],
    ):
        assert cli(*words).exit_code == 0
    assert "--with-summary" in cli("adapt", out, "--data", digits / "tinted", "--out", tmp_path / "no").output
    assert cli("export", finished.folder, "--folder", tmp_path / "more", "--with-summary").exit_code == 0
    assert cli("adapt", tmp_path / "more", "--data", digits / "tinted", "--out", tmp_path / "adapted").exit_code == 0


@pytest.mark.runs
def test_an_exported_folder_has_one_sites_own_weights_and_no_others(run, digits, tmp_path):
    finished = run("fedbn")
    assert cli("export", finished.folder, "--folder", tmp_path / "out", "--site", "tinted").exit_code == 0
    images = image_files(digits)
    assert Predictor(tmp_path / "out").predict(images) == Predictor(finished.folder, site="tinted").predict(images)


@pytest.fixture(params=["method", "backbone"])
def from_someone_else(request, run, tmp_path):
    """An exported folder whose code leaves a mark when it runs, and that code's name."""
    marking = f"\nopen({str(tmp_path / 'mark')!r}, 'w').close()\n"
    factory = "from torch.nn import *\ndef net(): return Sequential(Conv2d(3, 4, 3), AdaptiveAvgPool2d(1), Flatten())"
    if request.param == "method":
        (tmp_path / "own.py").write_text((ROOT / "examples/fedprox.py").read_text() + marking)
        finished = run(f"{tmp_path}/own.py:FedProx", {"rounds": 1, "domains": "plain"})
    else:
        (tmp_path / "own.py").write_text(factory + marking)
        finished = run("fedridge", RIDGE | {"backbone": f"{tmp_path}/own.py:net", "expansion": 0})
    folder = shutil.copytree(finished.folder, tmp_path / "theirs")
    shutil.copy(tmp_path / "own.py", folder)
    config = folder / "config.toml"
    config.write_text(config.read_text().replace(f"{tmp_path}/own.py", "own.py").replace("written-by", "# written-by"))
    (tmp_path / "mark").unlink()
    return folder, f"{folder}/own.py:{'FedProx' if request.param == 'method' else 'net'}"


@pytest.mark.runs
def test_no_stored_folder_runs_code_unasked(from_someone_else, digits, tmp_path):
    folder, code = from_someone_else
    for words in (
        ["predict", folder, digits],
        ["evaluate", folder, "--data", digits],
        ["export", folder, "--folder", tmp_path / "out"],
        ["adapt", folder, "--data", digits, "--out", tmp_path / "out"],
        ["run", "--resume", "--out", folder, "--engine", "inline"],
        ["run", "--init-from", folder, "--domains", "tinted", "--engine", "inline"],
    ):
        assert f"fedshift trust {code}" in cli(*words).output, words
    assert cli("report", folder, "--html", tmp_path / "page.html").exit_code == 0
    assert not (tmp_path / "mark").exists()
    assert cli("trust", code).exit_code == 0
    assert cli("predict", folder, digits).exit_code == 0


def test_onnxruntime_is_told_to_keep_quiet_before_it_is_imported(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os\nraise SystemExit(os.environ.get('ORT_DISABLE_TELEMETRY'))")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.syspath_prepend(tmp_path)
        patch.delitem(sys.modules, "onnxruntime", raising=False)
        patch.setenv("ORT_DISABLE_TELEMETRY", "0")
        from fedshift.model.export.onnx_file import export_onnx

        export_onnx(tmp_path, tmp_path / "model.onnx")
