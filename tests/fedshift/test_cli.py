import csv
import json
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.datasets.folders.class_folders import image_files
from tests.support.helpers import Finished, fedshift, same


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_command_loads_without_torch():
    code = "import sys, fedshift.cli, fedshift.launch.supervisor; print({'torch', 'flwr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_methods_as_json(cli):
    listed = {row["name"]: row for row in json.loads(cli("methods", "--json").stdout)}
    assert len(listed) >= 16
    assert (listed["reffil"]["scenario"], listed["reffil"]["sends"]) == ("incremental", ["weights", "lpg"])
    assert "source-only" in cli("methods").stdout


def test_methods_says_what_is_sent_with_an_epsilon(cli):
    listed = {row["name"]: row["sends_with_epsilon"] for row in json.loads(cli("methods", "--json").stdout)}
    assert [listed[name] for name in ("fedavg", "fedridge-adapt", "fedprox")] == [["gradients"], ["statistics"], []]
    assert "fedavg: gradients" in cli("methods").stdout


@pytest.mark.runs
def test_a_mistake_gives_status_2_and_no_traceback_under_ray(tmp_path):
    done = fedshift("run", "--set", "round=3", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "Error: Unknown setting 'round' for reffil. Did you mean 'rounds'?\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "rounds"], "KEY=VALUE"),
        (["--data", "nowhere"], "does not exist"),
        (["missing.toml"], "Cannot read"),
        (["--method", "fada", "--set", "allow-per-image=true", "--set", "trainable-blocks=0"], "trainable-blocks=1"),
        (["--resume"], "needs --out"),
        (["--method", "fdac", "--set", "blocks=1"], "only the last block"),
    ],
)
def test_other_mistakes(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli("run", "--engine", "inline", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_run_folder_and_repeating_a_run_from_its_config(cli, run, tmp_path):
    first = run("reffil")
    names = {"config.toml", "metrics.jsonl", "results.json", "model.safetensors", "checkpoint.safetensors"}
    names |= {"scores.safetensors", "listing.jsonl", "trained.safetensors"}
    assert {path.name for path in first.folder.glob("[!.]*")} == names | {f"task-{n}.safetensors" for n in (1, 2, 3)}
    results = first.results
    assert (results["format_version"], results["status"], results["classes"]) == (2, "completed", list("0123"))
    assert [step["domain"] for step in results["steps"]] == results["domains"] == ["plain", "slanted", "tinted"]
    assert min(results["seconds"], results["bytes_up"], results["bytes_down"]) > 0
    assert cli("run", first.folder / "config.toml", "--engine", "inline", "--out", tmp_path / "again").exit_code == 0
    assert same(first.weights, Finished(tmp_path / "again").weights)


def test_names_stay_text_in_the_terminal_and_in_csv(cli, run, own_digits, tmp_path, monkeypatch):
    for domain in own_digits.iterdir():
        for label, name in zip("0123", ("=1+1", "@a", '+b,"c', "-d"), strict=True):
            (domain / label).rename(domain / name)
    (own_digits / "plain").rename(own_digits / "[red]é")
    finished = run(settings={"data": str(own_digits), "rounds": 1})
    assert "\n[red]é  " in cli("run", "--resume", "--out", finished.folder, "--engine", "inline").stdout

    monkeypatch.chdir(own_digits / "tinted")
    assert cli("predict", finished.folder, "=1+1", "--csv", tmp_path / "out.csv").exit_code == 0
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6
    assert list(rows[0]) == ["path", "label", "confidence"]
    for row in rows:
        assert row["path"].startswith("./=1+1/")
        assert row["label"][0] == "'"
        assert 0.25 <= float(row["confidence"]) <= 1
        assert row["label"][1:] in finished.results["classes"]


def test_predict_agrees_with_scoring_and_explains_bad_input(cli, run, digits, tmp_path):
    finished = run("pl", {"rounds": 6})
    moved = shutil.move(finished.folder, tmp_path / "moved")
    rows = [line.split("\t") for line in cli("predict", moved, digits / "tinted").stdout.splitlines()]
    accuracy = 100 * sum(path.split("/")[-2] == label for path, label, _ in rows) / 24
    assert accuracy == pytest.approx(Finished(moved).results["target_accuracy"])

    (tmp_path / "bad.png").write_text("not an image")
    (tmp_path / "kept.csv").write_bytes(kept := b"path,label,confidence\r\nkept.png,a,1\r\n")
    for arguments, message in [
        ([moved, image_files(digits)[0], tmp_path / "bad.png"], "bad.png"),
        ([moved, tmp_path / "nothing.png"], "does not exist"),
        ([digits, digits], "not a run folder"),
    ]:
        result = cli("predict", *arguments, "--csv", tmp_path / "kept.csv")
        assert result.exit_code == 2
        assert message in result.stderr
    assert (tmp_path / "kept.csv").read_bytes() == kept
    (moved / "model.safetensors").write_bytes(b"damaged")
    assert "damaged" in cli("predict", moved, digits).stderr
