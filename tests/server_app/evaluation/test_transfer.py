"""Scoring the domains that are yet to come or held out, and backward and forward transfer."""

import pytest

from fedshift.common.errors import UserError
from fedshift.common.results.results_file import Results, TaskAccuracy, load_results
from fedshift.common.scenarios import SCENARIOS
from fedshift.common.scenarios.incremental import backward_transfer, forward_transfer
from tests.support.helpers import Finished, configure, go_on, raising_in_round, same, short_run

INCREMENTAL = SCENARIOS["incremental"]
STEPS = [
    TaskAccuracy(
        domain="a", pooled_accuracy=80, per_domain={"a": 80}, ahead={"b": 30, "c": 99}, untrained={"b": 10, "c": 12}
    ),
    TaskAccuracy(domain="b", pooled_accuracy=75, per_domain={"a": 90, "b": 60}, ahead={"c": 8}),
    TaskAccuracy(domain="c", pooled_accuracy=67, per_domain={"a": 85, "b": 45, "c": 70}),
]
THREE = {"domains": "plain,slanted,tinted"}


def test_transfer_by_hand():
    assert backward_transfer(STEPS) == ((85 - 80) + (45 - 60)) / 2
    assert forward_transfer(STEPS) == ((30 - 10) + (8 - 12)) / 2


def test_transfer_is_unknown_without_its_scores():
    assert backward_transfer(STEPS[:1]) is forward_transfer(STEPS[:1]) is backward_transfer([]) is None
    assert forward_transfer([STEPS[0], STEPS[1].model_copy(update={"ahead": {}}), STEPS[2]]) is None


def test_the_closing_lines_and_the_table_show_what_is_known(tmp_path):
    about = {"status": "completed", "method": "m", "scenario": "incremental", "dataset": "demo", "seed": 0}
    bare = Results(**about, domains=("a", "b", "c"), steps=STEPS, avg=74, last=67, forgetting=10)
    known = bare.model_copy(update={"backward_transfer": -5, "forward_transfer": 8})
    closing = INCREMENTAL.conclude(known, tmp_path)
    assert closing.table[2] == ["b", "90.00", "60.00", "(8.00)", "75.00"]
    assert "Backward transfer -5.00   Forward transfer +8.00" in closing.lines
    assert [row["Forward transfer"] for row in INCREMENTAL.table([[known], [bare]])[1]] == [[8], []]
    assert list(INCREMENTAL.table([[bare]])[1][0]) == ["Avg", "Last", "Forgetting"]


@pytest.mark.runs
def test_scoring_ahead_changes_nothing_else(run):
    plain, ahead = run("reffil", THREE), run("reffil", THREE | {"score-ahead": True})
    assert same(plain.weights, ahead.weights)
    for key in ("avg", "last", "forgetting", "backward_transfer", "evaluation"):
        assert plain.results[key] == ahead.results[key]
    steps = ahead.results["steps"]
    assert [list(step.get("ahead", ())) for step in steps] == [["slanted", "tinted"], ["tinted"], []]
    assert plain.results["forward_transfer"] is None
    before, untrained = steps[0]["ahead"]["slanted"] + steps[1]["ahead"]["tinted"], steps[0]["untrained"]
    assert ahead.results["forward_transfer"] == pytest.approx((before - sum(untrained.values())) / 2)


@pytest.mark.runs
def test_a_model_that_never_changes_scores_ahead_what_it_scores_later(tmp_path):
    def only_the_first_task(message, reply):
        if message.metadata.message_type == "train" and message.content["config"]["task"]:
            reply.content["weights"] = message.content["weights"]
        return reply

    steps = short_run("finetune", THREE | {"score-ahead": True}, tmp_path, intercept=only_the_first_task).results[
        "steps"
    ]
    assert steps[0]["ahead"] == {name: steps[2]["per_domain"][name] for name in ("slanted", "tinted")}
    assert steps[0]["untrained"] != steps[0]["ahead"]


@pytest.mark.runs
def test_a_held_out_domain_is_no_task_and_changes_no_weight(run, tmp_path):
    without = run("reffil", {"domains": "plain,tinted"})
    settings = THREE | {"scenario": "incremental", "hold-out": "Slanted"}
    with pytest.raises(KeyboardInterrupt):
        run("reffil", settings, out=tmp_path / "held", intercept=raising_in_round(2, KeyboardInterrupt()))
    held = go_on(Finished(tmp_path / "held"), tmp_path / "held", resume=True)
    assert same(without.weights, held.weights)
    results = load_results(held.folder)
    assert (results.domains, results.hold_out) == (("plain", "tinted"), "slanted")
    assert results.avg == without.results["avg"]
    assert results.unseen_accuracy == results.steps[1].unseen_accuracy
    assert all(step.unseen_accuracy is not None and not step.ahead for step in results.steps)
    assert "slanted never trained" in " ".join(INCREMENTAL.conclude(results, held.folder).lines)
    assert go_on(held, tmp_path / "next", domains="slanted").results["domains"] == ["plain", "tinted", "slanted"]


@pytest.mark.runs
def test_a_client_that_has_not_trained_measures_its_statistics_on_what_it_scores(run):
    finished = run("fedbn", THREE | {"scenario": "incremental", "hold-out": "tinted", "score-ahead": True})
    assert finished.model("site-weights/tinted")["trunk.stem.0.1.running_mean"].any()
    assert list(finished.results["steps"][0]["ahead"]) == ["slanted"]


@pytest.mark.runs
def test_real_sites_score_ahead(sites):
    results = sites({"a": ["plain"], "b": ["slanted"]}).run("finetune", {"score-ahead": True}).results
    assert list(results["steps"][0]["ahead"]) == list(results["steps"][0]["untrained"]) == ["slanted"]
    assert results["forward_transfer"] is not None


def test_hold_out_alone_is_cross_silo_and_masked_scores_are_refused():
    assert configure(method="reffil", hold_out="plain").settings.scenario == "cross-silo"
    with pytest.raises(UserError, match="clear=scores"):
        configure(method="finetune", score_ahead=True, secure_aggregation=True)
