"""Differences from a baseline, the tables of tasks and bytes, and the figures' files."""

import csv
import io
import json
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import fedshift
from fedshift.cli import app
from fedshift.common.storage.run_folder import RunFolder
from fedshift.report import figures
from fedshift.report.figures.settings import by_setting, series_of, varied_settings
from fedshift.report.groups import collect
from fedshift.report.inspection import inspect
from tests.support.helpers import short_run
from tests.support.programs import missing, works

pytestmark = pytest.mark.runs


@pytest.fixture(scope="module")
def sources(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    settings = {"data": str(digits), "domains": "plain,tinted", "eval-every": 1}
    return {method: short_run(method, settings, folder / method) for method in ("finetune", "pl")}


@pytest.fixture
def add(sources, tmp_path):
    """Put a copy of a real run's record under `tmp_path`, with other settings and figures."""

    def copy(source, config=None, metrics=(), **results):
        folder = RunFolder(tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}")
        folder.path.mkdir()
        folder.write_config(fedshift.load(sources[source].folder).config | (config or {}))
        (folder.path / "results.json").write_text(json.dumps(sources[source].results | results))
        for line, changes in zip(sources[source].metrics, metrics, strict=False):
            folder.append_metrics(line | changes)

    return copy


def report(*words):
    return CliRunner().invoke(app, ["report", *map(str, words)])


def lines(*words, **wanted):
    found = csv.DictReader(io.StringIO(report(*words, "--format", "csv").stdout))
    return [line for line in found if all(line[key] == value for key, value in wanted.items())]


def test_differences_pair_up_by_seed_in_every_format(add, tmp_path):
    for seed, last in {0: 50, 1: 60, 2: 70, 3: 0}.items():
        add("finetune", seed=seed, last=last)
    for seed, last in {4: 99, 2: 73, 1: 62, 0: 51}.items():
        add("finetune", method="mine", seed=seed, last=last)
    (line,) = lines(tmp_path, "--against", "finetune", method="mine", figure="Last")
    expected = stats.ttest_rel([51, 62, 73], [50, 60, 70]).confidence_interval()
    assert [float(line[key]) for key in ("difference", "low", "high")] == pytest.approx([2, *expected], abs=1e-4)
    assert (line["against"], line["pairs"], line["n"]) == ("finetune", "3", "4")
    for form in ("terminal", "markdown"):
        assert "+2.00 ± 2.48 (n=3)" in report(tmp_path, "--against", "finetune", "--format", form).stdout
    latex = report(tmp_path, "--against", "mine", "--format", "latex").stdout
    assert r"$-$2.00\\ \relax $\pm$ 2.48 (n=3)" in latex
    assert "difference" not in lines(tmp_path)[0]


def test_differences_pair_up_by_target_and_their_mean_needs_every_target(add, tmp_path):
    for seed, target, accuracy in [(0, "plain", 40), (0, "tinted", 60), (1, "plain", 90), (1, "tinted", 10)]:
        add("pl", seed=seed, target=target, target_accuracy=accuracy)
    for seed, target, accuracy in [(0, "plain", 41), (0, "tinted", 65), (1, "tinted", 17)]:
        add("pl", method="mine", seed=seed, target=target, target_accuracy=accuracy)
    found = {line["figure"]: line for line in lines(tmp_path, "--against", "pl", method="mine", site="")}
    gaps = {name: (float(line["difference"]), line["pairs"], bool(line["low"])) for name, line in found.items()}
    assert gaps == {"plain": (1, "1", False), "tinted": (6, "2", True), "Mean": (3, "1", False)}


def test_of_several_baselines_a_row_gets_the_one_with_its_settings(add, tmp_path):
    for lr, theirs, ours in [(0.1, 10, 11), (0.2, 50, 55)]:
        add("finetune", {"lr": lr}, last=theirs)
        add("finetune", {"lr": lr}, method="mine", last=ours)

    def gaps(name):
        return [float(line["difference"]) for line in lines(tmp_path, "--against", name, method="mine", figure="Last")]

    assert gaps("finetune") == [1, 5]
    assert gaps("finetune (lr=0.1)") == [1, 45]
    assert "Did you mean 'finetune'" in report(tmp_path, "--against", "finetun").stderr
    add("finetune", {"lr": 0.3}, method="mine")
    refused = report(tmp_path, "--against", "finetune")
    assert refused.exit_code == 2
    assert "finetune (lr=0.2)" in refused.stderr


def test_the_tables_of_tasks_and_of_bytes(add, tmp_path):
    for seed in (0, 1):
        first = {"domain": "plain", "pooled_accuracy": 80 + seed, "per_domain": {"plain": 80 + seed}}
        second = {"domain": "tinted", "pooled_accuracy": 60, "per_domain": {"plain": 50, "tinted": 70}}
        sent = {"up": {"weights": 3_000_000, "prompts": 2000 * seed}, "down": {"weights": 4_000_000}}
        steps = [first | {"ahead": {"tinted": 30}}, second]
        add("finetune", seed=seed, steps=steps, backward_transfer=-30.5, forward_transfer=5, bytes=sent)
    found = lines(tmp_path, "--per-task", "--bytes")

    def means(ending):
        return {(x["after"], x["figure"]): float(x["mean"]) for x in found if x["benchmark"].endswith(ending)}

    by_task = {("", "plain"): 80.5, ("", "tinted"): 60}
    assert by_task.items() <= means("by task").items()
    assert {("", "Backward transfer"): -30.5, ("", "Forward transfer"): 5}.items() <= means("tinted").items()
    matrix = {("plain", "plain"): 80.5, ("plain", "tinted"): 30, ("tinted", "plain"): 50, ("tinted", "tinted"): 70}
    assert means("and domain") == matrix
    assert {("", "Up: weights"): 3, ("", "Up: prompts"): 0.001, ("", "Down: weights"): 4}.items() <= means(
        "bytes"
    ).items()


def test_the_curve_of_bytes_is_the_mean_of_the_rounds_that_every_run_scored(add, tmp_path):
    def scored(sent, accuracy):
        return {"bytes_up": sent * 10**6, "bytes_down": 10**6, "pooled_accuracy": accuracy}

    add("finetune", seed=0, metrics=[scored(1, 10), scored(2, 20), scored(3, 30)])
    add("finetune", seed=1, metrics=[scored(3, 20), scored(4, None), scored(7, 50)])
    curve = figures.traffic(collect([tmp_path])[0][0]).axes[0].lines[0]
    assert curve.get_xydata().tolist() == [[3, 15], [6, 40]]


def test_a_figure_of_a_setting_holds_the_others_still_unless_they_change_in_step(add, tmp_path):
    for epochs, rounds, lr, last in [(10, 1, 0.1, 30), (2, 5, 0.1, 20), (2, 5, 0.5, 99)]:
        add("finetune", {"local-epochs": epochs, "rounds": rounds, "lr": lr}, last=last)
    (benchmark,), _ = collect([tmp_path])
    assert varied_settings(benchmark) == ["local-epochs", "lr", "rounds"]
    assert list(series_of(benchmark, "local-epochs")) == ["finetune (lr=0.1)"]
    (panel,) = [axes for axes in by_setting(benchmark, "local-epochs").axes if axes.get_title() == "Last"]
    assert [label.get_text() for label in panel.get_xticklabels()] == ["2", "10"]
    assert list(panel.lines[0].get_ydata()) == [20, 30]


def test_the_bars_count_every_image(sources):
    bars = figures.class_counts(collect([sources["finetune"].folder])[0][0]).axes[0].patches
    assert [(bar.get_y(), bar.get_height()) for bar in bars] == [(0, 6)] * 4 + [(6, 6)] * 4


def test_figures_are_vectors_and_replace_only_earlier_figures(add, tmp_path):
    add("finetune")
    words = tmp_path, "--figures", tmp_path / "new/figures", "--inspect", 0
    assert report(*words).exit_code == 0
    (svg,) = tmp_path.glob("new/figures/*/task-by-domain.svg")
    pdf, before = svg.with_suffix(".pdf"), svg.read_bytes()
    assert not list(ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}image"))
    assert not re.search(rb"/Subtype /(Image|Type3)", pdf.read_bytes())
    assert report(*words).exit_code == 0
    assert svg.read_bytes() == before
    pdf.write_text("my own")
    assert "not an earlier output" in report(*words).stderr
    assert pdf.read_text() == "my own"
    assert "is a file" in report(tmp_path, "--figures", pdf).stderr


OWN_METHOD = """
import torch
from fedshift.common.method import IncrementalMethod

class Mine(IncrementalMethod):
    def features_of(self, model, x):
        return torch.stack([torch.arange(len(x)), torch.full((len(x),), 7)], 1).float()
"""


def test_t_sne_of_ones_own_method_needs_trust_and_uses_its_features(run, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    folder = run(f"{tmp_path}/mine.py:Mine", {"rounds": 1, "domains": "plain,tinted"}).folder
    assert "--trust-code" in report(folder, "--figures", tmp_path / "f").stderr
    assert not list(tmp_path.glob("f/*/t-sne*"))
    assert report(folder, "--figures", tmp_path / "f", "--trust-code").exit_code == 0
    assert len(list(tmp_path.glob("f/*/t-sne*.pdf"))) == 2
    monkeypatch.setattr("sklearn.manifold.TSNE.fit_transform", lambda self, features: features)
    seen = inspect(collect([folder])[0][0].groups[0].first, trust_code=True, by_domain=True)
    assert [(each.title, len(each.points)) for each in seen.by_domain] == [("on plain", 5), ("on tinted", 5)]
    np.testing.assert_array_equal(seen.embeddings[-1].points, [[number, 7] for number in range(10)])


@pytest.mark.system
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(add, tmp_path, packages):
    if not works("pdflatex", "--version"):
        missing("pdflatex, with the package booktabs")
    for seed in (0, 1):
        add("finetune", seed=seed, last=50)
        add("finetune", {"lr": 0.5}, method="[my_$%&#{}~^\\<|>", seed=seed, last=40 + seed)
        add("pl", seed=seed)
    tables = report(tmp_path, "--against", "finetune", "--per-task", "--bytes", "--format", "latex").stdout
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{tables}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert ("Overfull \\hbox" in done.stdout) == ("graphicx" not in packages)
