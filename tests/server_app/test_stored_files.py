"""What is stored is checked when it is read, no file of the user's is lost, and no figure hides its flaws."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from flwr.app import Error, Message
from PIL import Image

from fedshift.common.config.reading import Reading
from fedshift.common.errors import DiskFullError, RunError, UserError
from fedshift.common.results.results_file import write_results
from fedshift.common.storage import cache, files
from fedshift.common.storage.run_folder import RunFolder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.reading.objects import manifest_of
from fedshift.launch import supervisor
from tests.support.helpers import Finished, command, same, set_flags, short_settings
from tests.support.inputs import cli, corpus, put
from tests.support.rig import wait_for


class StopError(BaseException):
    pass


def stop_in_round_2(message, reply):
    if message.content["config"].get("round") == 2:
        raise StopError
    return reply


def zero(path, count=2**15):
    """In the middle, as a failing disk would."""
    content = bytearray(path.read_bytes())
    count = min(count, len(content) // 4)
    content[-2 * count : -count] = bytes(count)
    path.write_bytes(content)


def crash(message, reply):
    hit = message.metadata.message_type == "train" and message.content["config"]["client"] != "client-0000"
    return Message(Error(2, "ZeroDivisionError"), reply_to=message) if hit else reply


def test_a_crash_fails_a_simulation_unless_there_is_a_quorum_and_then_shows_everywhere(run, tmp_path):
    with pytest.raises(RunError, match=r"(?s)client-0001, client-0002: ZeroDivisionError.*quorum"):
        run(settings={"domains": "plain"}, out=tmp_path / "failed", intercept=crash)
    resumed = cli("run", "--resume", "--out", tmp_path / "failed", "--engine", "inline", "--set", "quorum=0.3")
    assert resumed.exit_code == 0
    assert "allow-crashes = true" in (tmp_path / "failed/config.toml").read_text()

    folder = run(settings={"domains": "plain", "quorum": 0.3}, intercept=crash).folder
    for form in ("terminal", "markdown", "csv", "latex"):
        assert "4 replies dropped" in cli("report", folder, "--format", form).stdout
    cli("report", folder, "--html", tmp_path / "page.html", "--inspect", "0")
    assert "4 replies dropped" in (tmp_path / "page.html").read_text()


@pytest.mark.runs
def test_withheld_and_unused_images_show_in_the_closing_lines_and_the_report(own_digits, tmp_path):
    (own_digits / "plain/0/empty.png").touch()
    settings = short_settings("finetune", {"data": own_digits, "min-shard": 6, "skip-unreadable": True})
    closing = cli("run", "--engine", "inline", "--out", tmp_path / "run", *set_flags(settings)).stdout.partition("Avg")[
        2
    ]
    withheld = Finished(tmp_path / "run").results["withheld_images"]
    assert f"{withheld} images were withheld" in closing
    assert "not used" in closing
    assert f"{withheld} images withheld, 1 image file not used" in cli("report", tmp_path / "run").stdout


@pytest.mark.parametrize(("method", "change"), [("finetune", "label"), ("finetune", "pixels"), ("pl", "label")])
def test_runs_on_different_data_are_never_averaged(run, own_digits, tmp_path, method, change):
    """Under `pl` the change is to the target's labels, which no training sees."""
    for seed in (0, 1):
        run(method, {"data": str(own_digits), "seed": seed, "rounds": 1})
    path = image_files(own_digits / "tinted/0")[0]
    if change == "label":
        path.rename(own_digits / "tinted/1" / path.name)
    else:
        put(path.parent, path.name)
    run(method, {"data": str(own_digits), "seed": 2, "rounds": 1})
    printed = cli("report", *tmp_path.glob("run-*"), "--format", "markdown").stdout
    rows = [
        line.split(" | ") for line in printed.partition("by site")[0].splitlines() if line.startswith(f"| {method}")
    ]
    assert sorted(row[3] for row in rows) == ["0, 1", "2"]
    assert rows[0][-1] != rows[1][-1]
    assert "different data" in printed


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda run: shutil.rmtree(run / "sites"), r"sites/plain/1-0\.safetensors is missing"),
        (lambda run: shutil.rmtree(run / "sites/tinted"), r"sites/tinted/1-1\.safetensors is missing"),
        (lambda run: zero(run / "checkpoint.safetensors"), r"checkpoint\.safetensors is damaged"),
        (lambda run: zero(run / "sites/tinted/1-1.safetensors"), r"1-1\.safetensors is damaged"),
    ],
)
def test_a_run_with_missing_or_damaged_state_does_not_resume(run, tmp_path, damage, named):
    with pytest.raises(StopError):
        run("kd3a", out=(folder := tmp_path / "stopped"), intercept=stop_in_round_2)
    damage(folder)
    with pytest.raises(UserError, match=named):
        run("kd3a", out=folder, resume=True)


def test_a_damaged_model_does_not_predict(run, digits):
    zero((folder := run().folder) / "model.safetensors", 64)
    refused = cli("predict", folder, digits)
    assert refused.exit_code == 2
    assert "model.safetensors is damaged" in refused.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        Path.unlink,
    ],
)
def test_damaged_cache_entries_are_rebuilt(run, digits, tiny_vit, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path / "cache"))
    settings = {"data": shutil.make_archive(tmp_path / "digits", "zip", digits), "rounds": 1, **tiny_vit}
    expected = run("pl", settings).weights
    for kind in ("pixels", "features", "archives"):
        damaged = [file for entry in cache.entries() for file in entry.files() if f"/{kind}-" in file]
        for file in damaged:
            damage(Path(file))
        assert damaged
        assert same(expected, run("pl", settings).weights)


def test_damage_that_leaves_no_trace_in_a_files_times_is_found_at_use(own_digits, monkeypatch):
    pixels = corpus(own_digits).domains["plain"].pixels
    zero(Path(pixels.images.filename), 100)
    with pytest.raises(UserError, match=r"cache entry .* is damaged"):
        pixels.take(pixels.digests.argsort())
    assert len(corpus(own_digits).domains["plain"].pixels.take(pixels.digests.argsort())) == 24


def test_the_cache_is_shown_and_pruned_and_nothing_else_is_touched(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(put(tmp_path, "my-photos/2020/a.png")))
    corpus(digits, image_size=256)
    assert "14.4 MB  decoded images" in cli("cache").stdout
    assert "Freed 0.0 MB" in cli("cache", "prune", "--unused-for", 1).stdout
    assert "Freed 14.4 MB" in cli("cache", "prune").stdout
    assert not cache.entries()
    assert (tmp_path / "my-photos/2020/a.png").exists()


def test_the_cache_shows_images_that_came_from_python(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path))
    manifest_of({"north": [(Image.new("L", (8, 8)), "benign")]}, Reading())
    assert "images that Python code passed in" in cli("cache").stdout


def test_what_clears_up_after_a_killed_command_leaves_a_resumed_run_alone(run, tmp_path):
    finished = run("fedavg", {"rounds": 1})
    write_results(finished.folder, finished.results | {"status": "running"})

    def clear_up():
        (scratch := tmp_path / "scratch").mkdir()
        (scratch / supervisor.OWNED_FILE).write_bytes(bytes(finished.folder))
        supervisor._clear_up(scratch, "stopped", "killed")
        return finished.results["status"]

    with RunFolder(finished.folder).claimed(resume=True):
        assert clear_up() == "running"
    assert clear_up() == "stopped"


def fill_the_disk(monkeypatch, folder):
    flush = os.fsync

    def fail(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").resolve().is_relative_to(folder):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(descriptor)

    monkeypatch.setattr(files.os, "fsync", fail)


@pytest.mark.parametrize(
    ("full", "named"), [("cache", "the cache in"), ("run", "run/config"), ("run/sites", "run/sites")]
)
def test_a_full_disk_is_named(run, tmp_path, monkeypatch, full, named):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path / "cache"))
    fill_the_disk(monkeypatch, tmp_path / full)
    with pytest.raises((DiskFullError, UserError), match=f"^The disk is full, so .*{named}"):
        run("kd3a", out=tmp_path / "run")


@pytest.mark.parametrize("kind", ["withdraw", "adapt"])
def test_a_folder_that_a_full_disk_has_cut_short_does_not_block_another_try(run, digits, tmp_path, kind):
    folder = run("fedridge", {"backbone": "random-conv"}).folder
    more = {"withdraw": ["--domain", "plain"], "adapt": ["--data", digits / "plain"]}[kind]
    words = [kind, folder, *more, "--out", tmp_path / "new"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "copyfile", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        assert f"The disk is full, so {tmp_path / 'new'} cannot be written" in cli(*words).stderr
    assert cli(*words).exit_code == 0


@pytest.mark.parametrize("kind", ["predict", "report", "export", "check"])
def test_only_an_earlier_output_is_replaced_and_a_full_disk_keeps_it(run, own_digits, tmp_path, monkeypatch, kind):
    folder = run(settings={"domains": "plain", "rounds": 1}).folder
    words = {
        "predict": ["predict", folder, own_digits, "--csv"],
        "report": ["report", folder, "--inspect", "0", "--html"],
        "export": ["export", folder, "--onnx"],
        "check": ["data", "check", own_digits, "--contact-sheet"],
    }[kind]
    (manifest := tmp_path / "labels.csv").write_text("path,label,domain\n")
    for precious in (folder / "model.safetensors", manifest, image_files(own_digits)[0]):
        before, refused = precious.read_bytes(), cli(*words, precious)
        assert refused.exit_code == 2
        assert "not an earlier output" in refused.stderr
        assert precious.read_bytes() == before
    (output := tmp_path / "out/output.png").parent.mkdir()
    assert cli(*words, output).exit_code == 0
    before = output.read_bytes()
    fill_the_disk(monkeypatch, output.parent)
    assert "The disk is full" in cli(*words, output).stderr
    assert output.read_bytes() == before
    assert list(output.parent.iterdir()) == [output]


def test_an_unreadable_image_can_be_skipped_in_predicting(run, own_digits):
    folder = run().folder
    expected = cli("predict", folder, own_digits).stdout
    (own_digits / "plain/0/empty.png").touch()
    assert "skip-unreadable" in cli("predict", folder, own_digits).stderr
    skipping = cli("predict", folder, own_digits, "--skip-unreadable")
    assert (skipping.exit_code, skipping.stdout) == (0, expected)
    assert "empty.png" in skipping.stderr


@pytest.mark.parametrize(("written", "resume"), [(0.3, []), (0.3, ["--resume"]), (1, ["--resume"])])
def test_a_run_that_was_killed_as_it_began_leaves_a_usable_folder(run, digits, tmp_path, written, resume):
    expected = run()
    config = (expected.folder / "config.toml").read_bytes()
    (folder := tmp_path / "killed").mkdir()
    (folder / ".lock").touch()
    (folder / ".config.toml.partial").write_bytes(config[: int(written * len(config))])
    flags = set_flags(short_settings("finetune", {"data": digits})) if written < 1 else []
    assert cli("run", "--engine", "inline", "--out", folder, *resume, *flags).exit_code == 0
    assert same(expected.weights, Finished(folder).weights)


@pytest.mark.runs
def test_the_runs_of_a_killed_sweep_end_with_it(tmp_path):
    (tmp_path / "sweep.toml").write_text('method = "finetune"\nengine = "inline"\nrounds = 100000\n')
    results = tmp_path / "out/run/results.json"
    with subprocess.Popen(command("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "out")) as sweep:
        wait_for(results.exists)
        children = psutil.Process(sweep.pid).children()
        sweep.kill()
    try:
        wait_for(lambda: json.loads(results.read_text())["status"] == "stopped", 60)
    except TimeoutError:
        for child in children:
            child.kill()
        raise


@pytest.mark.runs
def test_every_figure_of_ten_domains_is_legible_at_80_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    domains = [f"hospital-{number}" for number in range(10)]
    data = put(tmp_path / "data", *(f"{name}/{label}/{n}.png" for name in domains for label in "ab" for n in range(3)))
    settings = short_settings("finetune", {"data": data, "rounds": 1, "clients": 1, "clients-per-round": 1})
    printed = cli(
        "run", "--engine", "inline", "--out", tmp_path / "run", *set_flags(settings | {"transition": 0})
    ).stdout
    table = printed.partition("accuracy (%)\n")[2].partition("Avg")[0]
    steps = Finished(tmp_path / "run").results["steps"]
    figures = [f"{value:.2f}" for step in steps for value in (*step["per_domain"].values(), step["pooled_accuracy"])]
    assert sorted(word for word in table.split() if "." in word) == sorted(figures)
    assert max(map(len, table.splitlines())) <= 80
    assert all(table.count(name) >= 3 for name in domains)
