"""The runs of every release open, predict as they did, resume and go on."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import fedshift
from fedshift.common.config.options import keys_of, values_before
from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.common.config.stored import config_of_run
from fedshift.common.errors import UserError
from fedshift.common.storage.model_file import load_model
from fedshift.common.version import VERSION
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.experiments.sweep import read_sweep, run_sweep, state_of
from fedshift.model.predict import Predictor
from fedshift.report.groups import collect
from fedshift.strategies import find_method
from tests.support.defaults import NEEDED_BY_NEW_RUNS, change_every_default
from tests.support.helpers import Finished, assert_close, go_on, set_flags
from tests.support.inputs import SITES, cli, put, tree

pytestmark = pytest.mark.runs

HERE = Path(__file__).parent
STOPPED = [(version, name) for version in ("0.1.0", "0.2.0") for name in ("gradient", "adaptation", "closed-form")]
STOPPED.append(("0.2.0", "patients"))


@pytest.fixture(params=["today's defaults", "other defaults"])
def any_defaults(request, monkeypatch):
    if request.param == "other defaults":
        change_every_default(monkeypatch, but=NEEDED_BY_NEW_RUNS)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_model_predicts_as_it_did_and_no_file_is_changed(study, any_defaults):
    before = files_in(study.folder)
    assert len(study.predictions) >= 6
    for name, expected in study.predictions.items():
        found = Predictor(study / name, "cpu", site="south").predict(study.images)
        assert [row.label for row in found] == [label for label, _ in expected], name
        assert [row.confidence for row in found] == pytest.approx([value for _, value in expected], abs=1e-4), name
    assert files_in(study.folder) == before


def test_every_run_opens_whole(study):
    for folder in (path.parent for path in study.folder.rglob("results.json")):
        run = fedshift.load(folder)
        written = json.loads((folder / "results.json").read_text())
        assert run.results.items() >= (written | {"format_version": 2}).items()
        assert len(run.metrics) == written.get("rounds", 0)
        assert run.results["history"][0]["versions"] == [study.version]
        assert "trained on" in cli("record", folder).stdout


def test_a_migrated_config_leaves_no_option_to_a_default(study):
    for folder in (study / "runs").iterdir():
        options = config_of_run(folder, find_method).options
        assert fedshift.load(folder).config["options"].keys() | values_before(type(options)).keys() == keys_of(
            type(options)
        )


@pytest.mark.parametrize(("version", "name"), STOPPED)
def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(study_of, any_defaults, version, name):
    study = study_of(version)
    assert Finished(study / f"stopped/{name}").results["status"] == "stopped"
    resumed = study.carry_out(f"stopped/{name}", resume=True)
    assert_close(resumed.weights, Finished(study / f"runs/{name}").weights)
    assert resumed.results["history"][-1]["versions"] == [version, VERSION]
    assert (resumed.results["format_version"], resumed.results["written_by"]) == (2, VERSION)
    assert (resumed.folder / "listing.jsonl").exists()


def test_a_stopped_or_repeated_run_keeps_its_split_where_a_new_one_would_find_patients(latest):
    rows = [f"{path},{number // 2}" for number, path in enumerate(sorted((latest / "images").rglob("*.png")))]
    (latest / "images/patients.csv").write_text("\n".join(["path,patient", *rows]))
    assert "with groups from a table" in cli("data", "check", latest / "images").stdout
    resumed = latest.carry_out("stopped/gradient", resume=True)
    assert_close(resumed.weights, Finished(latest / "runs/gradient").weights)
    assert cli("run", latest / "runs/gradient/config.toml", "--out", latest / "again").exit_code == 0
    assert_close(Finished(latest / "again").weights, resumed.weights)


def test_a_stopped_run_with_masks_and_an_epsilon_keeps_both(latest, any_defaults):
    resumed = latest.carry_out("stopped/private", resume=True)
    finished = Finished(latest / "runs/private")
    assert resumed.results["privacy"] == finished.results["privacy"]
    assert [step["domain"] for step in resumed.results["steps"]] == ["north", "south", "west"]


def test_a_stopped_run_without_a_listing_names_the_domain_that_differs(study):
    put(study / "images/south/bars", "new.png")
    with pytest.raises(UserError, match=r"cannot go on.\n  The domain 'south' differs.$"):
        study.carry_out("stopped/gradient", resume=True)


def test_a_runs_config_repeats_it(study):
    assert cli("run", study / "runs/adaptation/config.toml", "--out", study / "again").exit_code == 0
    assert_close(Finished(study / "again").weights, Finished(study / "runs/adaptation").weights)


def test_a_key_that_is_deleted_from_a_copied_config_takes_todays_default(latest):
    lines = (latest / "runs/gradient/config.toml").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(("reading", "pixel-rule", "group-by"))]
    (latest / "copy.toml").write_text("\n".join(kept))
    settings = plan(gather(latest / "copy.toml", {}, None, False), find_method).config.settings
    assert (settings.pixel_rule, settings.group_by, settings.ignore) == (3, "auto", ())


def test_a_finished_run_goes_on_with_a_new_domain(study):
    continued = go_on(Finished(study / "runs/gradient"), study / "continued", domains="west")
    assert list(continued.results["steps"][-1]["per_domain"]) == ["north", "south", "west"]
    assert [event["versions"] for event in continued.results["history"]] == [[study.version], [VERSION]]


def test_a_closed_form_model_is_adapted(study):
    done = cli("adapt", study / "runs/closed-form", "--data", study / "images/west", "--out", study / "adapted")
    assert done.exit_code == 0, done.output
    assert Finished(study / "adapted").results["evidence"]["distance"] > 0


def test_a_withdrawal_gives_the_releases_model_and_a_withdrawn_model_loses_another_domain(latest):
    cli("withdraw", latest / "runs/closed-form", "--domain", "south", "--out", latest / "again")
    assert_close(Finished(latest / "again").weights, Finished(latest / "runs/withdrawn").weights)
    cli("withdraw", latest / "runs/withdrawn", "--domain", "west", "--out", latest / "north")
    assert Finished(latest / "north").results["domains"] == ["north"]


def test_a_sweep_skips_its_finished_run_and_resumes_the_other(study, any_defaults):
    cells = read_sweep(study / "sweep.toml", {})
    assert [state_of(cell, study / "sweep" / cell.name) for cell in cells] == ["finished", "broken"]


@pytest.mark.system
def test_a_sweep_ends_as_it_would_have_and_is_reported_in_one_row(study):
    assert run_sweep(read_sweep(study / "sweep.toml", {}), study / "sweep", 1, print) == []
    assert_close(Finished(study / "sweep/seed=1").weights, Finished(study / "runs/swept").weights)
    (benchmark,), left_out = collect([study / "sweep"])
    assert [[record.seed for record in group.records] for group in benchmark.groups] == [[0, 1]]
    assert left_out == []


def test_a_report_draws_a_run(study):
    assert cli("report", study / "runs/gradient", "--html", study / "page.html").exit_code == 0
    assert "Confusion matrix" in (study / "page.html").read_text()


def test_half_a_comparison_ends_as_the_whole_one_did(latest, any_defaults):
    settings = {"backbone-width": 4, "image-size": 16, "domains": "north,south", "threads": 1}
    words = ["--data", latest / "patients.csv", "--folds", 2, "--out", latest / "half-comparison"]
    done = cli("compare", *words, *set_flags(settings))
    assert done.stdout.count("(done)") == 6, done.output
    found, expected = (
        json.loads((latest / name / "comparison.json").read_text()) for name in ("half-comparison", "comparison")
    )
    for arm in ("alone", "federated", "pooled", "unseen"):
        for site in ("north", "south"):
            assert found[arm][site]["confusion"] == expected[arm][site]["confusion"]
            assert found[arm][site]["calibration_error"] == pytest.approx(
                expected[arm][site]["calibration_error"], abs=0.01
            )


def test_a_run_of_0_1_keeps_its_images_and_its_pixels(tmp_path):
    """0.1 dropped .jfif files, took `val` for a class, and turned deep images black."""
    stored = shutil.copytree(HERE / "0.1.0-reading", tmp_path / "stored")
    data = tree(stored / "data", "{site}/{label}/{n}.png")
    tree(data, "{site}/{label}/deep-{n}.png", count=2, dtype="uint16")
    tree(data, "{site}/{label}/{n}.jfif", count=1)
    put(data, *(f"{site}/val/{n}.png" for site in SITES for n in range(4)))
    assert_close(go_on(None, stored / "stopped", resume=True).weights, Finished(stored / "finished").weights)
    config = fedshift.load(stored / "stopped").config
    assert (config["group-by"], config["options"]["exact-sources"]) == ("none", 1000)

    Image.new("L", (8, 8)).save(black := tmp_path / "black.png")
    deep, expected = fedshift.load(stored / "finished").predict(data / "north/benign/deep-0.png", black)
    assert deep.confidence == pytest.approx(expected.confidence, abs=1e-6)


def test_a_run_from_before_0_1_resumes(tmp_path):
    resumed = go_on(None, shutil.copytree(HERE / "prerelease/stopped", tmp_path / "run"), resume=True)
    assert_close(resumed.weights, load_model(HERE / "prerelease/finished/model.safetensors")[0])
    assert fedshift.load(resumed.folder).config["precision"] == "fp32"


def test_a_run_from_before_0_1_predicts_is_reported_and_goes_on(tmp_path):
    finished = HERE / "prerelease/finished"
    assert len(fedshift.load(finished).predict(demo_folder() / "plain/0")) > 40
    assert [group.label for group in collect([finished.parent])[0][0].groups] == ["reffil"]
    assert "reffil trained on plain, slanted" in cli("record", finished).stdout
    continued = go_on(Finished(finished), tmp_path / "run", domains="tinted")
    assert list(continued.results["steps"][-1]["per_domain"]) == ["plain", "slanted", "tinted"]
