"""Sweeps, reports, TensorBoard and the notebook API."""

import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import fedshift
from fedshift.cli import app
from fedshift.common.errors import UserError
from fedshift.common.storage.run_folder import RunFolder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.experiments.sweep import Cell, note_keys, read_sweep, run_sweep, state_of
from fedshift.model.predict import Predictor
from fedshift.report.groups import collect
from fedshift.report.inspection import inspect
from tests.support.defaults import NEEDED_BY_NEW_RUNS, change_every_default
from tests.support.helpers import ROOT, Finished, raising_in_round, same, short_settings


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_a_sweep_crosses_its_grid_with_each_case(tmp_path):
    (tmp_path / "s.toml").write_text(
        'rounds = 2\n[grid]\nseed = [0, 1]\n[[cases]]\nmethod = "reffil"\ngrid.gpl = [true, false]\n'
        '[[cases]]\nmethod = "finetune"\nseed = 7\ndata = "my images"\n'
    )
    cells = read_sweep(tmp_path / "s.toml", {"lr": "0.5"})
    assert [cell.name for cell in cells[:4]] == [f"reffil_gpl={g}_seed={s}" for s in (0, 1) for g in ("true", "false")]
    assert cells[4].settings == {
        "rounds": 2,
        "method": "finetune",
        "seed": 7,
        "data": str(tmp_path / "my images"),
        "lr": "0.5",
    }
    assert len(cells) == 5
    assert re.fullmatch(r"[\w=-]+", cells[4].name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nseed = 3", "must be a list"),
        ("[grid]\nlr = [0.1, -1]", "the run lr=.*Bad lr"),
        ("[cases]\nseed = 1", r"\[\[cases\]\]"),
        ("[grid]\nrounds = [1, 2]", "varies 'rounds'"),
        ("[[cases]]\ngrid.rounds = [1, 2]", "varies 'rounds'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_sweep(tmp_path / "s.toml", {"rounds": 1})


@pytest.mark.parametrize(
    ("methods", "defaults"),
    [(["finetune", "plain.py:Plain"], {"precision": "fp32"}), (["finetune", "reffil", "fedridge"], {})],
)
def test_the_methods_of_a_sweep_train_in_one_precision(tmp_path, methods, defaults):
    (tmp_path / "plain.py").write_text("import fedshift.common.method as m\nclass Plain(m.IncrementalMethod): pass")
    (tmp_path / "s.toml").write_text(f"grid.method = {methods}")
    assert [cell.defaults for cell in read_sweep(tmp_path / "s.toml", {})] == [defaults] * len(methods)


def test_the_shipped_sweeps_are_valid():
    sizes = {path.stem: len(read_sweep(path, {})) for path in ROOT.glob("sweeps/*/*.toml")}
    assert (sizes["reffil-table-5"], sizes["fdac-table-1"], sizes["pacs-adaptation"]) == (6 * 3, 12 * 4 * 3, 20 + 10)


def test_a_sweep_skips_resumes_and_outlives_a_failure(run, digits, tmp_path):
    interrupt = raising_in_round(2, KeyboardInterrupt)
    settings, out = short_settings("finetune", {"data": str(digits), "engine": "inline"}), tmp_path / "sweep"
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (tmp_path / "s.toml").write_text(
        "\n".join([*lines, "[[cases]]\ndomains = 'nowhere'\n[[cases]]\ngrid.seed = [0, 1, 2]"])
    )
    done = run(out=out / "seed=0").folder / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        run(settings={"seed": 1}, out=out / "seed=1", intercept=interrupt)
    run(settings={"seed": 2, "lr": 0.5}, out=out / "seed=2")
    written, said = done.stat().st_mtime_ns, []
    assert sorted(run_sweep(read_sweep(tmp_path / "s.toml", {}), out, 2, said.append)) == ["domains=nowhere", "seed=2"]
    assert done.stat().st_mtime_ns == written
    assert any("lr was 0.5" in line for line in said)
    assert "resuming after round 1" in (out / "seed=1.log").read_text()
    assert "no domain 'nowhere'" in (out / "domains=nowhere.log").read_text()
    assert same(run(settings={"seed": 1}).weights, Finished(out / "seed=1").weights)


def test_a_sweep_notices_a_setting_that_its_file_has_dropped_but_not_a_changed_default(
    run, digits, tmp_path, monkeypatch
):
    settings = short_settings("finetune", {"data": str(digits), "domains": "plain", "classes": "0,1", "lr": 0.5})
    note_keys(Cell("a", settings), folder := tmp_path / "a")
    run(settings=settings, out=folder)
    for key, message in {"lr": "lr was 0.5, not 0.03", "classes": "classes was .*, not unset"}.items():
        with pytest.raises(UserError, match=message):
            state_of(Cell("a", {name: value for name, value in settings.items() if name != key}), folder)
    change_every_default(monkeypatch, but=NEEDED_BY_NEW_RUNS)
    assert state_of(Cell("a", settings), folder) == "finished"


def doctored(source, folder, config=None, **results):
    """A copy of a run's record with other figures."""
    folder.mkdir(parents=True)
    RunFolder(folder).write_config(fedshift.load(source.folder).config | (config or {}))
    (folder / "results.json").write_text(json.dumps(source.results | results))


def figures(folder):
    return list(csv.DictReader(io.StringIO(cli("report", folder, "--format", "csv").stdout)))


def test_only_seeds_are_averaged_and_each_once(run, tmp_path):
    source, records = run(), tmp_path / "records"
    for seed, last in enumerate((50, 60, 70)):
        doctored(source, records / str(seed), {"threads": seed + 1}, seed=seed, last=last)
    doctored(source, records / "repeat", seed=0, last=0)
    doctored(source, records / "unfinished", seed=5, status="failed")
    doctored(source, records / "faster", {"lr": 0.5}, last=99)
    doctored(source, records / "tuning", {"validation": 0.2}, last=11, scored_on="validation")
    doctored(source, records / "elsewhere", {"data": "/other"}, last=22)
    found = {(row["seeds"], row["mean"], row["std"]) for row in figures(records) if row["figure"] == "Last"}
    assert found == {("0, 1, 2", "60.0000", "10.0000"), *(("0", f"{last}.0000", "") for last in (99, 11, 22))}
    shown = cli("report", records)
    assert all(text in shown.stdout for text in ("60.00 ± 10.00", "lr=0.5", "resnet10", "cpu", "last round"))
    assert "repeats" in shown.stderr
    assert "status is failed" in shown.stderr


def test_each_row_shows_its_own_value_of_a_setting_that_varies(run, tmp_path):
    source = run("fedavg", {"rounds": 1})
    for lr in (0.1, 0.2, 0.3):
        doctored(source, tmp_path / f"records/{lr}", {"lr": lr})
    (table,), _ = collect([tmp_path / "records"])
    assert sorted(group.differences for group in table.groups) == ["lr=0.1", "lr=0.2", "lr=0.3"]


def test_scoring_more_often_costs_no_bytes_of_training(run):
    rarely, often = (run("fedavg", {"eval-every": rounds, "site-heads": False}).results for rounds in (0, 1))
    assert (often["bytes_up"], often["bytes_down"]) == (rarely["bytes_up"], rarely["bytes_down"])
    assert often["scoring_bytes"] == 2 * rarely["scoring_bytes"] > 0


def test_the_mean_over_targets_needs_every_target(run, tmp_path):
    source = run("pl")
    for seed, target, accuracy in [(0, "plain", 40), (0, "tinted", 60), (1, "plain", 90)]:
        doctored(source, tmp_path / f"r/{seed}{target}", seed=seed, target=target, target_accuracy=accuracy)
    means = {row["figure"]: (float(row["mean"]), row["n"]) for row in figures(tmp_path / "r") if not row["site"]}
    assert means == {"plain": (65, "2"), "tinted": (60, "1"), "Mean": (50, "1")}
    assert "60.00 (n=1)" in cli("report", tmp_path / "r", "--format", "markdown").stdout


def test_the_page_has_every_figure_and_names_stay_text(run, own_digits, tmp_path):
    name = "=<img src=x>|$\\a_&"
    (own_digits / "tinted").rename(own_digits / name)
    incremental = run("reffil", {"data": str(own_digits)}, out=tmp_path / "r/a")
    run("pl", {"data": str(own_digits), "target": name}, out=tmp_path / "r/b")
    assert cli("report", tmp_path / "r", "--html", tmp_path / "page.html").exit_code == 0
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(dict(attributes))
    parser.feed((tmp_path / "page.html").read_text())
    images = [tag for tag in tags if "src" in tag]
    assert all(image["src"].startswith("data:image/svg+xml") for image in images)
    kinds = {"Learning curves", "Task by domain", "Spread by domain", "Accuracy against bytes sent", "t-SNE"}
    assert kinds <= {image["alt"].partition(":")[0] for image in images}
    assert figures(tmp_path / "r")[0]["figure"] == f"'{name}"
    assert r"=\<img src=x>\|$\\a\_\&" in cli("report", tmp_path / "r", "--format", "markdown").stdout
    assert r"\$\textbackslash{}a\_\&" in cli("report", tmp_path / "r", "--format", "latex").stdout

    record = collect([incremental.folder])[0][0].groups[0].first
    seen = inspect(record)
    assert 100 * seen.confusion.trace() / seen.confusion.sum() == pytest.approx(incremental.results["last"])
    assert [len(embedding.points) for embedding in seen.embeddings] == [5, 10, 15]
    shutil.rmtree(own_digits)
    assert cli("report", incremental.folder, "--html", tmp_path / "page.html").exit_code == 0
    assert all(text in (tmp_path / "page.html").read_text() for text in ("No t-SNE", "Confusion matrix", "ROC"))


def test_tensorboard_shows_the_metrics(run):
    finished = run(settings={"tensorboard": True})
    events = EventAccumulator(str(finished.folder / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("pooled_accuracy")}
    assert logged == pytest.approx({row["round"]: row["pooled_accuracy"] for row in finished.metrics[1::2]})


def test_the_notebook_api(run, digits, tmp_path, capsys):
    settings = {key.replace("-", "_"): value for key, value in short_settings("finetune", {}).items()}
    made = fedshift.run(out=tmp_path / "api", data=digits, engine="inline", **settings)
    assert "round 6/6" in capsys.readouterr().out
    assert same(run().weights, Finished(made.folder).weights)
    loaded = fedshift.load(str(tmp_path / "api"))
    assert (loaded.results["status"], loaded.config["rounds"], len(loaded.metrics)) == ("completed", 2, 6)
    assert loaded.predict(digits / "plain/0") == Predictor(made.folder).predict(image_files(digits / "plain/0"))
    with pytest.raises(fedshift.UserError, match="Did you mean 'rounds'"):
        fedshift.run(out=tmp_path / "bad", engine="inline", round=1)
    with pytest.raises(fedshift.UserError, match="not a run folder"):
        fedshift.load(tmp_path)
