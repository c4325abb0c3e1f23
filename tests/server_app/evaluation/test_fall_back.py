"""Falling back: the rule, and what a run and `fedshift adapt` then deliver."""

import pytest
import torch

import fedshift
from fedshift.common.errors import UserError
from fedshift.common.evaluation.fall_back import Knowledge, weigh
from fedshift.common.method import AdaptationClient, AdaptationMethod
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.model.adapt import adapt
from fedshift.model.predict import Predictor
from fedshift.strategies import reference_to
from tests.support.helpers import Finished, go_on, same
from tests.support.inputs import cli

ON_FEATURES = {"backbone": "random-conv", "added-blocks": 1, "closed-form-start": True}
TRUTH = torch.arange(300) % 3
FLAWED = torch.cat([(TRUTH[:15] + 1) % 3, TRUTH[15:]])


def reason(before, after, apart=8, **known):
    features = apart * torch.eye(3, 10).double()[TRUTH] + torch.randn(300, 10)
    return weigh(features, torch.eye(3)[before], torch.eye(3)[after], None, Knowledge(**known))[0]


def test_without_knowledge_only_better_clusters_speak_for_adapting():
    assert reason(FLAWED, TRUTH) == "clusters"
    assert reason(TRUTH, FLAWED) == reason(TRUTH, TRUTH) == "no-gain"
    assert reason(FLAWED, (TRUTH + 1) % 3) == "overruled"
    assert reason(FLAWED, TRUTH, apart=0) == "no-clusters"
    assert reason(FLAWED, TRUTH.clamp(max=1)) == "class-lost"


def test_shares_and_labels_decide_even_without_clusters():
    leaning = torch.cat([torch.zeros(90, dtype=torch.int64), TRUTH[90:]])
    even = torch.full((3,), 1 / 3)
    assert reason(leaning, TRUTH, apart=0, shares=even) == "shares-for"
    assert reason(TRUTH, leaning, apart=0, shares=even) == "shares-against"
    assert reason(TRUTH, TRUTH.clamp(max=1), shares=torch.tensor([0.3, 0.7, 0])) == "shares-for"
    labels = {place: int(TRUTH[place]) for place in range(6)}
    assert reason(leaning, TRUTH, apart=0, labels=labels) == "labels-for"
    assert reason(TRUTH, leaning, labels=labels) == reason(TRUTH, TRUTH, labels=labels) == "labels-against"


class CollapsingClient(AdaptationClient):
    def adapt(self):
        self.model.bias.data[0] += 1000
        return self.update()


class Collapsing(AdaptationMethod):
    client = CollapsingClient


def test_a_collapse_is_kept_but_not_delivered(run, digits, tmp_path):
    finished = run(reference_to(Collapsing), ON_FEATURES)
    results = finished.results
    assert (results["choice"]["delivered"], results["choice"]["reason"]) == ("start", "class-lost")
    assert same(finished.model("start"), finished.weights)
    delivered = fedshift.load(finished.folder).predict(digits / "tinted")
    accuracy = 100 * sum(row.label == row.path.parent.name for row in delivered) / 24
    assert results["target_accuracy"] == results["evaluation"]["overall"]["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 25
    other = Predictor(finished.folder / "not-delivered")
    assert {row.label for row in other.predict([row.path for row in delivered])} == {"0"}
    again = go_on(None, finished.folder, resume=True)
    assert again.results["target_accuracy"] == results["target_accuracy"]
    assert same(finished.model("start"), again.weights)


def test_a_method_that_does_not_adapt_has_nothing_to_choose(run):
    assert "choice" not in run("source-only", ON_FEATURES).results


def test_given_shares_correct_only_the_starts_bias(run):
    finished = run(reference_to(Collapsing), ON_FEATURES | {"target-shares": "0:25%,1:25,2:25,3:25"})
    assert finished.results["choice"]["corrected"]
    start = finished.model("start")
    assert [name for name, tensor in finished.weights.items() if not tensor.equal(start[name])] == ["bias"]


def table_of_labels(digits, path, site="tinted"):
    files = sorted((digits / site).glob("*/*"))[::3]
    path.write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    return str(path)


def test_a_few_labels_decide_and_change_no_adapted_weight(run, digits, tmp_path):
    def adapted(finished):
        inner = "not-delivered" if finished.results["choice"]["delivered"] == "start" else ""
        return load_tensors(finished.folder / inner / "model.safetensors")[0]

    labelled = run("pl", ON_FEATURES | {"target-labels": table_of_labels(digits, tmp_path / "few.csv")})
    assert labelled.results["choice"]["reason"].startswith("labels-")
    assert same(adapted(labelled), adapted(run("pl", ON_FEATURES)))


@pytest.mark.parametrize(
    ("shares", "message"),
    [("0:1,1:1,2:1", "lacks '3'"), ("0:1,cat:2", "not a class"), ("0:many", "with its share"), ("0:-1", "its share")],
)
def test_wrong_shares_stop_the_run_before_it_trains(run, tmp_path, shares, message):
    with pytest.raises(UserError, match=message):
        run("pl", {"target-shares": shares}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_labels_of_other_images_are_refused(run, digits, tmp_path):
    with pytest.raises(UserError, match="does not adapt to"):
        run("pl", {"target-labels": table_of_labels(digits, tmp_path / "few.csv", "plain")})


def test_adapting_alone_falls_back_to_the_model_with_its_calibration(run, digits, tmp_path):
    finished = run("fedavg", {"domains": "plain,slanted", "calibration": 0.3})
    adapted = adapt(finished.folder, digits / "tinted", tmp_path / "new", {"target-lr": 5, "batch-size": 8})
    assert adapted.choice.delivered == "start"
    before, after = (fedshift.load(each).predict(digits / "tinted") for each in (finished.folder, tmp_path / "new"))
    assert before == after
    assert not same(finished.weights, Finished(tmp_path / "new" / "not-delivered").weights)


def test_a_threshold_for_a_sites_head_does_not_pass_to_the_model_without_it(run, digits, tmp_path):
    finished = run("fedavg", {"domains": "plain,slanted"})
    promise = ["--sensitivity", 0.1, "--confidence", 0.5, "--positive-class", "1", "--site", "plain"]
    assert cli("threshold", finished.folder, *promise, "--out", tmp_path / "own").exit_code == 0
    assert Predictor(tmp_path / "own").head_file
    adapted = adapt(tmp_path / "own", digits / "tinted", tmp_path / "new", {"target-lr": 5, "batch-size": 8})
    assert adapted.choice.delivered == "start"
    assert Predictor(tmp_path / "new").calibration.threshold is None
