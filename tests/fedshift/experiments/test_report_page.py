"""The page of a run, a comparison and a sweep, and the tables by site."""

import csv
import html
import io
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.evaluation.coarse import coarsened
from fedshift.common.evaluation.count_records import load_counts, save_counts
from fedshift.common.evaluation.counts import CONFIDENCE_BINS, count
from fedshift.common.storage.run_folder import RunFolder
from fedshift.report.figures.scores import reliability_points, roc_points
from tests.support.helpers import ROOT, set_flags, short_run
from tests.support.programs import missing, works

CLOSED_FORM = {"backbone": "random-conv", "expansion": 16, "domains": "plain,tinted,slanted"}
OF_A_RUN = ["Scores by site", "Gain from a site's own head", "ROC", "Confusion matrix", "Model card"]


def scored(classes, images):
    generator = np.random.default_rng(1)
    labels = generator.integers(classes, size=images)
    odds = np.exp(generator.normal(size=(images, classes)) + np.eye(classes)[labels])
    probabilities = odds / odds.sum(1, keepdims=True)
    return probabilities, labels, count(probabilities, probabilities.argmax(1), labels, np.arange(images))


@pytest.mark.parametrize("classes", [2, 5])
def test_roc_points_are_those_of_scikit_learn(classes):
    """Images that share a bin give one point."""
    probabilities, labels, counts = scored(classes, 100)
    for number, ranks in enumerate(counts.ranks):
        ours = np.stack(roc_points(ranks), 1) / 100
        truth = labels == number, probabilities[:, number]
        theirs = np.stack(roc_curve(*truth, drop_intermediate=False)[:2], 1)
        assert {*map(tuple, ours.round(9))} <= {*map(tuple, theirs.round(9))}
        assert len(ours) >= len(theirs) - 5
        assert np.diff(ours[:, 0]) @ (ours[1:, 1] + ours[:-1, 1]) / 2 == pytest.approx(roc_auc_score(*truth), abs=1e-3)


@pytest.mark.parametrize("classes", [2, 5])
def test_reliability_points_are_those_of_scikit_learn(classes):
    probabilities, labels, counts = scored(classes, 500)
    right, stated = calibration_curve(probabilities.argmax(1) == labels, probabilities.max(1), n_bins=CONFIDENCE_BINS)
    np.testing.assert_allclose(reliability_points(counts.confidence), [100 * stated, 100 * right], atol=1e-4)


def cli(*words):
    done = CliRunner().invoke(app, list(map(str, words)))
    assert done.exit_code == 0, (done.output, done.exception)
    return done.stdout


def page_of(folder, tmp_path, *more):
    cli("report", folder, "--html", tmp_path / "page.html", "--inspect", 0, *more)
    page = (tmp_path / "page.html").read_text()
    for panel in re.findall(r"<section>.*?</section>", page, re.DOTALL):
        assert re.search("<(td|img|dd)", panel)
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
    assert not any(str(place) in text for place in (tmp_path.parent, ROOT))
    return text, [
        html.unescape(title).split(" and ")[0].removesuffix(" curves") for title in re.findall("<h2>(.*)</h2>", page)
    ]


def table_of(folder):
    return list(csv.DictReader(io.StringIO(cli("report", folder, "--format", "csv"))))


@pytest.fixture(scope="module")
def finished(digits, tmp_path_factory):
    settings = CLOSED_FORM | {"data": str(digits), "scenario": "cross-silo"}
    return short_run("fedridge", settings, tmp_path_factory.mktemp("page") / "run")


@pytest.mark.runs
def test_a_run_leads_with_its_finding_and_has_no_chart_of_one_dot(finished, tmp_path):
    text, panels = page_of(finished.folder, tmp_path)
    overall = finished.results["evaluation"]["overall"]
    assert f"reaches {overall['balanced_accuracy']:.1f}% balanced accuracy" in text.partition("Scores by site")[0]
    assert panels == OF_A_RUN
    assert " ".join(f"{name} {' '.join(map(str, row))}" for name, row in enumerate(overall["confusion"])) in text
    (line,) = [each for each in table_of(finished.folder) if (each["site"], each["figure"]) == ("all sites", "AUC")]
    found = [float(line[key]) for key in ("mean", "interval_low", "interval_high")]
    assert found == pytest.approx([overall["auc"], *overall["intervals"]["auc"]], abs=1e-4)


@pytest.mark.runs
def test_coarse_counts_give_rough_curves_and_masked_ones_none(finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished.folder, tmp_path / "run"))
    for file in (folder.counts, folder.shared_counts):
        save_counts(file, {site: coarsened(counts, 8, 5) for site, counts in load_counts(file).items()})
    text, panels = page_of(folder.path, tmp_path)
    assert "these curves are rough" in text
    assert panels == OF_A_RUN
    for file in (folder.counts, folder.shared_counts):
        save_counts(file, {})
    text, panels = page_of(folder.path, tmp_path)
    assert "no ROC or reliability curves" in text
    assert panels == [name for name in OF_A_RUN if name != "ROC"]


@pytest.mark.runs
def test_a_sweep_on_ones_own_images_ranks_by_balanced_accuracy_and_pairs_by_seed(finished, tmp_path):
    by_method = {"common": (90, [50, 52, 57]), "rare": (60, [70, 71, 72])}
    for method, (accuracy, by_seed) in by_method.items():
        for seed, balanced in enumerate(by_seed):
            results = finished.results | {"method": method, "seed": seed, "last": accuracy}
            results["evaluation"]["overall"]["balanced_accuracy"] = balanced
            (folder := tmp_path / f"sweep/{method}{seed}").mkdir(parents=True)
            shutil.copy(finished.folder / "config.toml", folder)
            (folder / "results.json").write_text(json.dumps(results))
    assert table_of(tmp_path / "sweep")[0]["method"] == "rare"
    text, _ = page_of(tmp_path / "sweep", tmp_path)
    assert "rare ranks first, with 71.0% balanced accuracy" in text
    low, high = stats.ttest_rel(by_method["rare"][1], by_method["common"][1]).confidence_interval()
    assert f"all sites +18.0 ({low:+.1f} to {high:+.1f})" in text


@pytest.mark.runs
@pytest.mark.parametrize("settings", [{}, {"validation": 0.3}])
def test_a_comparison_is_one_subject_in_closed_form_or_by_fold_runs(digits, tmp_path, settings):
    chosen = CLOSED_FORM | {"domains": "plain,tinted", "min-shard": 1} | settings
    cli("compare", "--data", digits, "--folds", 2, "--out", tmp_path / "c", *set_flags(chosen))
    found = json.loads((tmp_path / "c/comparison.json").read_text())
    text, panels = page_of(tmp_path / "c", tmp_path)
    assert f"average {found['mean_balanced_accuracy']['personal']:.1f}% balanced accuracy" in text
    assert panels[:2] == ["Scores by site", "Each site's gain"]
    assert panels.count("Model card") == 1
    assert "ROC" in panels
    lines = {(each["site"], each["model"], each["figure"]): each for each in table_of(tmp_path / "c")}
    gain = found["differences"]["personal - alone"]["plain"]["auc"]
    line = lines["plain", "personal - alone", "AUC"]
    printed = [float(line[key]) for key in ("mean", "interval_low", "interval_high")]
    assert printed == pytest.approx([gain["difference"], *gain["interval"]], abs=1e-4)


@pytest.mark.runs
def test_models_that_were_changed_after_training_have_pages(finished, digits, tmp_path):
    promise = "--sensitivity", 0.5, "--confidence", 0.5, "--positive-class", "1"
    cli("threshold", finished.folder, *promise, "--data", digits, "--out", tmp_path / "set")
    text, panels = page_of(tmp_path / "set", tmp_path)
    threshold = json.loads((tmp_path / "set/results.json").read_text())["calibration"]["threshold"]
    assert f"labelled 1 from a probability of {threshold:.3f}" in text
    assert "ROC" in panels
    cli("adapt", finished.folder, "--data", digits / "tinted", "--out", tmp_path / "adapted")
    text, panels = page_of(tmp_path / "adapted", tmp_path)
    assert "its accuracy is not known" in text
    assert panels == ["Without labels", "Model card"]


@pytest.mark.parametrize("folder", ["prerelease", "0.1.0-reading"])
def test_old_runs_have_a_page_without_their_images(tmp_path, folder):
    text, panels = page_of(ROOT / "tests/released" / folder, tmp_path)
    assert "reaches an accuracy of" in text
    assert panels[:2] == ["Accuracy", "Model card"]


# It shows the page in a frame of each width, since a headless window cannot be as narrow as a phone.
_MEASURE = """<body><script>
for (const width of [390, 1200]) {
  const frame = Object.assign(document.createElement("iframe"), {width, srcdoc: PAGE});
  frame.onload = () => {
    const page = frame.contentDocument, drawn = [...page.images].filter(image => image.naturalWidth).length;
    const tables = page.querySelectorAll("table").length;
    const fits = page.documentElement.scrollWidth <= width;
    document.body.append(`[${width}: fits ${fits}, ${drawn} pictures, ${tables} tables]`);
  };
  document.body.append(frame);
}
</script>"""


@pytest.mark.system
def test_a_browser_shows_the_page_at_both_widths_and_prints_it(finished, tmp_path):
    if not (works("chromium", "--version") and shutil.which("pdftotext")):
        missing("chromium and poppler-utils")

    def chromium(option, file):
        quiet = "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"
        command = ["chromium", "--headless", *quiet, option, (tmp_path / file).as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout

    page_of(finished.folder, tmp_path)
    page = (tmp_path / "page.html").read_text()
    (tmp_path / "frames.html").write_text(_MEASURE.replace("PAGE", json.dumps(page)))
    measured = chromium("--dump-dom", "frames.html")
    for width in (390, 1200):
        assert f"[{width}: fits true, {page.count('<img')} pictures, 6 tables]" in measured
    chromium(f"--print-to-pdf={tmp_path / 'page.pdf'}", "page.html")
    printed = subprocess.check_output(["pdftotext", tmp_path / "page.pdf", "-"], text=True)
    assert all(text in printed for text in (*OF_A_RUN, "calibration", "Limits"))
