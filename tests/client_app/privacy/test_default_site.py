"""What leaves a site that was set up with no options, and what it keeps."""

import csv
import json
import shutil
import stat

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedshift.client_app.loading.loader import Loader
from fedshift.client_app.privacy.ledgers import Budget, Release
from fedshift.common.config.request import Request
from fedshift.common.errors import RunError, UserError
from fedshift.common.method import Client
from fedshift.common.privacy.protocol import MASKED
from fedshift.common.protocol.wire import pack, unpack
from fedshift.datasets.partition.site_data import SiteData
from fedshift.strategies import method_references
from tests.support.helpers import QUICK_OPTIONS, Finished, Traffic, same
from tests.support.inputs import cli, put
from tests.support.sites import ONE_EACH, TWO_AND_ONE

pytestmark = pytest.mark.runs

RIDGE = {"backbone": "random-conv"}
HALF = {"test-fraction": 0.5}  # which gives these sites ten patients on each side


def sent_records(federation, site):
    return [(each["kind"], each["masked"]) for entry in federation.sent(site) for each in entry.get("records", [])]


def test_a_closed_form_run_masks_every_record_and_still_has_a_table_by_site(sites, run):
    federation = sites(ONE_EACH).with_defaults()
    asked = {
        "method": "fedridge",
        "engine": "deployment",
        "sites": list(ONE_EACH),
        "backbone-width": 4,
        "image-size": 16,
    }
    federation.carry_out(Request([asked | HALF], federation.folder / "run"))
    finished = Finished(federation.folder / "run")
    assert {record for site in ONE_EACH for record in sent_records(federation, site)} == {(MASKED, True)}
    assert same(run("fedridge", RIDGE | HALF | {"scenario": "cross-silo"}).weights, finished.weights)
    evaluation = finished.results["evaluation"]
    assert {site: scores["images"] for site, scores in evaluation["per_site"].items()} == dict.fromkeys(ONE_EACH, 12)
    assert evaluation["overall"]["images"] == 36
    assert finished.results["privacy"]["unmasked"] == {}


@pytest.mark.parametrize("method", sorted(set(method_references()) - {"fada"}))
def test_every_method_runs_without_a_refusal(sites, method):
    """FADA needs each site's consent."""
    chosen = QUICK_OPTIONS.get(method, {}) | (RIDGE if "ridge" in method else {})
    results = sites(ONE_EACH).with_defaults().run(method, chosen).results
    assert (results["withheld_images"], results["dropped_replies"]) == (0, 0)


def test_a_domain_that_several_sites_have_is_scored_over_all_of_them(sites):
    federation = sites({"a": ["plain"], "b": ["plain"], "c": ["tinted"]}).with_defaults()
    per_domain = federation.run("fedavg", HALF).results["evaluation"]["per_domain"]
    assert {name: scores["images"] for name, scores in per_domain.items()} == {"plain": 24, "tinted": 12}


@pytest.mark.parametrize(
    ("method", "unmasked"),
    [
        ("reffil", {"weights": ["plain", "slanted"], "lpg": ["plain", "slanted", "tinted"]}),
        ("fdac", {"weights": ["plain", "slanted", "tinted"], "summary": ["plain", "slanted"]}),
    ],
)
def test_what_goes_unmasked_is_named_at_the_server_and_at_each_site_before_any_training(
    sites, caplog, capsys, method, unmasked
):
    said = []

    def at_the_first_training(message):
        if message.metadata.message_type == "train" and not said:
            said.extend([caplog.text, capsys.readouterr().out])

    results = sites(ONE_EACH).with_defaults().run(method, alter=at_the_first_training).results
    assert results["privacy"]["unmasked"] == unmasked
    for record, senders in unmasked.items():
        assert f"Not masked: '{record}' from {', '.join(senders)}" in said[0]
        assert all(f"Not masked: '{record}' from {site}" in said[1] for site in senders)


def test_the_summary_of_three_sites_is_masked(sites, run):
    federation = sites(ONE_EACH).with_defaults()
    masked = federation.run("fedavg", {"evidence": True, "rounds": 1})
    assert {kind for kind, _ in sent_records(federation, "plain")} == {MASKED}
    assert masked.model("summary")["counts"] == 3 * 19


def test_a_site_sends_nothing_unmasked_that_was_not_announced(sites, monkeypatch):
    monkeypatch.setattr("fedshift.common.privacy.plan.MaskingPlan.masks", lambda *_: False)
    with pytest.raises(RunError, match="did not say before the run that 'weights' would go unmasked"):
        sites(ONE_EACH).with_defaults().run("fedavg")


def test_two_sites_are_no_group(sites):
    federation = sites(TWO_AND_ONE).with_defaults()
    assert federation.run("fedavg").results["privacy"]["unmasked"] == {"weights": ["a", "b"]}
    with pytest.raises(UserError, match="requires groups of 3"):
        federation.run("fedavg", {"secure-aggregation": True, "min-group": 2}, out="pair")


@pytest.mark.parametrize(("fraction", "error"), [(0.7, RunError), (0.99, UserError)])
def test_sites_that_are_left_with_too_little_do_not_expose_a_large_one(sites, fraction, error):
    federation = sites(ONE_EACH).with_defaults()
    put(federation.data["plain"], *(f"plain/{label}/more-{n}.png" for label in "0123" for n in range(50)))
    with pytest.raises(error):
        federation.run("fedridge", RIDGE | {"scenario": "cross-silo", "test-fraction": fraction})
    assert sent_records(federation, "plain") == []


@pytest.mark.parametrize("masks", [False, "auto"])
def test_a_one_shot_stage_needs_every_site(sites, masks):
    def lose(message, reply):
        return (
            None
            if (message.metadata.message_type, message.content["config"]["client"]) == ("train", "slanted")
            else reply
        )

    federation = sites(ONE_EACH).with_defaults()
    chosen = RIDGE | {"scenario": "cross-silo", "secure-aggregation": masks}
    with pytest.raises(RunError, match="slanted"):
        federation.run("fedridge", chosen, intercept=lose)
    assert Finished(federation.folder / "run").results["status"] == "failed"
    assert federation.run("fedridge", chosen, resume=True).results["history"][-1]["sites"] == list(ONE_EACH)


def test_a_class_of_one_patient_enters_only_a_masked_sum_with_others_of_its_kind(sites):
    federation = sites(ONE_EACH).with_defaults()
    for site in ONE_EACH:
        put(federation.data[site], f"{site}/7/{site}.png")
    put(federation.data["plain"], "plain/8/alone.png")
    chosen = RIDGE | {"scenario": "cross-silo", "test-fraction": 0.01}
    masked = federation.run("fedridge", chosen)
    plain = federation.run("fedridge", chosen | {"secure-aggregation": False}, out="plain-run")
    assert masked.model("summary")["counts"][-2:].tolist() == [3, 0]
    assert plain.model("summary")["counts"][-2:].tolist() == [0, 0]
    assert (masked.results["withheld_images"], plain.results["withheld_images"]) == (1, 4)


SENDABLE = st.fixed_dictionaries(
    {
        "method": st.sampled_from(["fedavg", "fedewc", "reffil", "fedridge"]),
        "batch-size": st.sampled_from([2, 8, 32]),
        "steps-per-epoch": st.sampled_from([0, 1, 3]),
        "local-epochs": st.sampled_from([1, 4]),
        "test-fraction": st.sampled_from([0.1, 0.5, 0.9]),
        "classes": st.sampled_from(["", "0,1"]),
        "group-by": st.sampled_from(["auto", "none", "unknown"]),
        "class-weight": st.sampled_from(["none", "balanced"]),
        "fisher-images": st.sampled_from([1, 11, 512]),
    }
)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(chosen=SENDABLE)
def test_whatever_the_server_sets_no_record_is_made_from_too_few_patients(tmp_path_factory, sites, monkeypatch, chosen):
    """Each patient has two images. The test itself follows which of them the network is given for each message."""
    folder = tmp_path_factory.mktemp("site")
    federation = sites({})
    put(folder / "data", *(f"{n % 4}/patient-{n:02d}/{view}.png" for n in range(20) for view in "ab"))
    federation.folder = folder
    federation.configs = {
        "a": {"site": "a", "data": str(folder / "data"), "state": str(folder / "a"), "layout": "class", "threads": 1}
    }
    paths, used, stored, read = [], set(), Loader._stored, SiteData.__init__

    def reading(data, *arguments):
        read(data, *arguments)
        paths[:] = data.paths["a"]

    def loading(loader, domain, rows, progress):
        used.update(paths[row].split("/")[-2] for row in rows)
        return stored(loader, domain, rows, progress)

    def check(message, reply):
        if reply.has_content() and (
            reply.content.array_records or "total/a" in reply.content.metric_records.get("metrics", {})
        ):
            assert len(used) >= 10
        used.clear()
        return reply

    own = {"fisher-images"} if chosen["method"] != "fedewc" else set()
    asked = {key: value for key, value in chosen.items() if key not in {"method", *own}} | {"rounds": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Loader, "_stored", loading)
        patch.setattr(SiteData, "__init__", reading)
        try:
            federation.run(chosen["method"], asked, intercept=check)
        except (RunError, UserError) as error:
            assert "min-shard" in str(error) or "left to train on" in str(error) or "1 training image" in str(error)


@pytest.mark.parametrize(
    ("method", "chosen"),
    [
        ("fedavg", {"batch-size": 2, "steps-per-epoch": 1}),
        ("reffil", {"batch-size": 2, "steps-per-epoch": 1, "local-epochs": 50}),
        ("fedewc", {"fisher-images": 1}),
    ],
)
def test_settings_that_make_a_record_tiny_get_none(sites, method, chosen):
    federation = sites({"plain": ["plain"]}).with_defaults()
    with pytest.raises(RunError, match="than min-shard allows"):
        federation.run(method, chosen | {"rounds": 1})
    assert "records" not in federation.sent("plain")[-1] or federation.sent("plain")[-1]["records"] == []


@pytest.mark.parametrize(
    "pattern", ["MRN44001{n:02d}/{label}/a.png", "Okonkwo {n}/{label}/a.png", "Maria Garcia/{label}/{n}.png"]
)
def test_no_name_leaves_that_could_be_a_persons(sites, capsys, pattern):
    federation = sites({"a": ["plain"]})
    shutil.rmtree(federation.data["a"])
    put(
        federation.data["a"], *(pattern.format(n=n, label=label) for n in range(3) for label in ("benign", "malignant"))
    )
    federation.configs["a"]["layout"] = "domain/class"
    with pytest.raises(UserError, match="its own log says why"):
        federation.run("finetune")
    assert "could be a person's" in capsys.readouterr().err
    assert pattern[:5] not in json.dumps(federation.sent("a"))


def test_an_error_tells_the_server_nothing_of_the_sites_values(sites, monkeypatch):
    reasons = set()
    for number, error in enumerate([UserError("mean 0.123"), KeyError("scan.png"), ZeroDivisionError()]):
        monkeypatch.setattr(Client, "train", lambda client, error=error: (_ for _ in ()).throw(error))
        federation = sites({f"site-{number}": ["plain"]})
        with pytest.raises(RunError):
            federation.run("finetune", out=f"run-{number}")
        reasons.add(federation.sent(f"site-{number}")[-1]["error"])
    assert len(reasons) == 1


def test_a_sites_hash_cannot_be_tested_against_a_guess_of_its_images(sites):
    federation = sites({"a": ["plain"], "b": ["plain"]})
    reports = json.loads((federation.run("fedavg").folder / "sites.json").read_text())["reports"]
    assert reports["a"]["images"] != reports["b"]["images"]
    assert reports["a"]["domains"]["plain"]["cut"] != reports["b"]["domains"]["plain"]["cut"]


def test_under_a_budget_nothing_that_a_site_says_counts_its_images(sites):
    federation = sites(ONE_EACH).with_defaults(max_epsilon=10)
    put(federation.data["plain"], *(f"plain/0/more-{n}.png" for n in range(30)), "plain/0/scan.heic")
    chosen = RIDGE | {"scenario": "cross-silo", "epsilon": 1, "min-shard": 30, "test-fraction": 0.01}
    finished = federation.run("fedridge", chosen, intercept=(traffic := Traffic()))
    reports = json.loads((finished.folder / "sites.json").read_text())["reports"]
    assert len({(each["passed_over"], each["domains"][site]["train"]) for site, each in reports.items()}) == 1
    assert (
        len(
            {
                entry["values"]["examples"]
                for site in ONE_EACH
                for entry in federation.sent(site)
                if entry["stage"] == "upload" and entry["records"]
            }
        )
        == 1
    )
    assert len(traffic) == 3


def test_renaming_a_domain_does_not_renew_the_budget():
    def release(run, domain):
        return Release(run=run, domains=[domain], by_group=False, cost=1.0)

    assert Budget(releases={"1": release("first", "a"), "2": release("first", "b")}).cost() == 1
    assert Budget(releases={"1": release("first", "a"), "2": release("second", "renamed")}).cost() == 2


def test_a_site_keeps_its_own_scores_and_predictions_even_if_it_sends_none(sites, run):
    federation = sites(ONE_EACH).with_defaults()
    finished = federation.run("fedridge", RIDGE | {"scenario": "cross-silo"})
    assert finished.results["evaluation"] is None
    (kept,) = federation.folder.glob("tinted/runs/*")
    record = json.loads(cli("record", kept, "--json").stdout)
    simulated = run("fedridge", RIDGE | {"scenario": "cross-silo"}).results["evaluation"]["per_domain"]["tinted"]
    assert (record["sites"], record["evaluation"]["overall"]["confusion"]) == (list(ONE_EACH), simulated["confusion"])
    assert len(list(csv.DictReader((kept / "test-predictions.csv").open()))) == 5


def test_a_delivered_model_is_never_replaced(sites):
    federation = sites({"a": ["plain"]})
    first = federation.run("finetune")

    def other_weights(message):
        if message.metadata.message_type == "query.deliver":
            message.content["weights"] = pack({name: t * 0 for name, t in unpack(message.content["weights"]).items()})

    assert "keeps that" in federation.run("finetune", resume=True, alter=other_weights).results["warnings"][-1]
    assert same(first.weights, Finished(next(federation.folder.glob("a/runs/*"))).weights)


def test_only_their_owner_can_enter_a_run_a_sites_state_and_the_cache(sites, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path / "cache"))
    federation = sites({"a": ["plain"]})
    folders = [federation.run("fedridge", RIDGE).folder, federation.folder / "a", *(tmp_path / "cache").iterdir()]
    assert len(folders) > 2
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}
