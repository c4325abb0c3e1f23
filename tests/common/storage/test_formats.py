"""Every stored file states its version and its writer, and a stored config owes nothing to today's defaults."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from fedshift.common.config import limits
from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan, resolve
from fedshift.common.config.stored import config_of_run
from fedshift.common.errors import UserError
from fedshift.common.storage.formats import Format
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.common.version import VERSION
from fedshift.strategies import find_method, method_references
from tests.support.defaults import NEEDED_BY_NEW_RUNS, change_every_default
from tests.support.helpers import configure, go_on, raising_in_round, same
from tests.support.sites import ONE_EACH

COUNTING = Format(
    [lambda values, path: values | {"steps": [2]}, lambda values, path: values | {"steps": [*values["steps"], 3]}]
)


@pytest.mark.parametrize(
    ("stored", "steps"),
    [
        ({}, [2, 3]),
        ({"format_version": 1}, [2, 3]),
        ({"format_version": 2, "steps": []}, [3]),
        ({"format_version": 3, "steps": []}, []),
    ],
)
def test_a_file_takes_each_step_from_its_own_version_on(stored, steps):
    assert COUNTING.migrated(stored, Path("file")) == {"format_version": 3, "steps": steps}


@pytest.mark.parametrize("version", [0, 4, "2", None, [1]])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(UserError, match=r"file has format version .*; this fedshift reads up to 3"):
        COUNTING.migrated({"format_version": version}, Path("file"))


def stamp_of(path):
    if path.suffix == ".toml":
        values = tomllib.loads(path.read_text())
        return values["format-version"], values["written-by"]
    if path.suffix == ".safetensors":
        with safe_open(path, "np") as file:
            text = file.metadata()["fedshift"]
    else:
        text = path.read_text() if path.suffix == ".json" else path.read_text().splitlines()[0]
    values = json.loads(text)
    return values["format_version"], values["written_by"]


def test_every_file_of_a_deployment_states_its_version_and_its_writer(sites):
    federation = sites(ONE_EACH).with_keys()
    federation.run(
        "fedridge", {"scenario": "cross-silo", "backbone": "random-conv", "secure-aggregation": True, "epsilon": 8}
    )
    files = [
        path for path in federation.folder.rglob("*") if path.suffix in (".toml", ".json", ".jsonl", ".safetensors")
    ]
    assert {path.name for path in files} >= {"site.toml", "sites.json", "budget.json", "listing.jsonl", "sent.jsonl"}
    assert {path: stamp_of(path) for path in files} == dict.fromkeys(files, (2, VERSION))


def test_a_tensor_file_of_version_2_needs_its_checksum(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "x", {"fedshift": '{"format_version": 2}'})
    with pytest.raises(UserError, match="damaged"):
        load_tensors(tmp_path / "x")


@pytest.mark.parametrize("method", method_references())
def test_no_default_or_limit_changes_a_stored_config(tmp_path, monkeypatch, method):
    stored = configure(method=method, allow_per_image=True)
    RunFolder(tmp_path).write_config(stored.as_table())
    change_every_default(monkeypatch)
    monkeypatch.setattr(limits, "_LARGEST_FLOAT", 0)
    assert config_of_run(tmp_path, find_method).as_table() == stored.as_table()
    assert plan(gather(None, {}, tmp_path, True), find_method).config.as_table() == stored.as_table()
    assert resolve(gather(tmp_path / "config.toml", {}, None, False), find_method).as_table() == stored.as_table()


def test_the_changed_defaults_do_change_a_new_run(monkeypatch):
    before = configure(method="kd3a").as_table()
    change_every_default(monkeypatch, but=NEEDED_BY_NEW_RUNS)
    after = configure(method="kd3a").as_table()
    assert all(before[key] != after[key] for key in ("momentum", "fit", "optimizer", "group-by", "lr", "options"))


@pytest.mark.parametrize(
    ("method", "scenario"), [("fedbn", "incremental"), ("reffil", "cross-silo"), ("shot", "adaptation")]
)
def test_no_default_changes_how_a_run_resumes(run, tmp_path, monkeypatch, method, scenario):
    unbroken = run(method, {"scenario": scenario})
    with pytest.raises(KeyboardInterrupt):
        run(method, {"scenario": scenario}, out=tmp_path / "stopped", intercept=raising_in_round(2, KeyboardInterrupt))
    change_every_default(monkeypatch)
    resumed = go_on(None, tmp_path / "stopped", resume=True)
    assert same(unbroken.weights, resumed.weights)
    assert unbroken.results["evaluation"] == resumed.results["evaluation"]


def test_a_config_that_a_person_wrote_is_never_taken_for_an_old_runs(tmp_path):
    (tmp_path / "mine.toml").write_text(
        "cache-frozen = true\nround-timeout = 60\nallow-per-image = false\nworkers = 2\n[options]\ngpl = false\n"
    )
    assert resolve(gather(tmp_path / "mine.toml", {}, None, False), find_method).settings.pixel_rule == 3


@pytest.mark.parametrize("text", ["", "# rounds = 2\n", "format-version = 2\n"])
def test_a_config_without_settings_does_not_start_the_demo(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match="has no settings"):
        gather(tmp_path / "mine.toml", {}, None, False)


def test_a_runs_config_that_has_lost_a_key_is_refused(tmp_path):
    RunFolder(tmp_path).write_config({key: value for key, value in configure().as_table().items() if key != "fit"})
    with pytest.raises(UserError, match="lack 'fit'"):
        config_of_run(tmp_path, find_method)
