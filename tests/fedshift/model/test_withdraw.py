"""Taking a site out of a model, and the record of what is behind one."""

import json
import shlex
import shutil

import pytest
import torch

import fedshift
from fedshift.common.errors import UserError
from fedshift.common.storage.tensor_files import load_groups
from fedshift.model.withdraw import withdraw
from tests.support.helpers import Finished, go_on, same
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH

RIDGE = {"backbone": "random-conv", "min-shard": 0}
TOGETHER = RIDGE | {"scenario": "cross-silo"}


def without(finished, name):
    withdraw(finished.folder, name, out := finished.folder.with_name(f"{finished.folder.name}-{name}"))
    return Finished(out)


@pytest.mark.parametrize("settings", [RIDGE, TOGETHER, TOGETHER | {"class-weight": "balanced"}])
def test_the_model_is_that_of_a_run_without_the_site_and_its_class(run, own_digits, tmp_path, settings):
    (own_digits / "slanted/3").rename(own_digits / "slanted/1b")
    settings = settings | {"data": str(own_digits)}
    whole, expected = run("fedridge", settings), run("fedridge", settings | {"domains": "plain,tinted"})
    moved = own_digits.rename(tmp_path / "elsewhere")
    left = without(whole, "slanted")
    assert (left.folder / "model.safetensors").read_bytes() == (expected.folder / "model.safetensors").read_bytes()
    assert fedshift.load(left.folder).predict(moved) == fedshift.load(expected.folder).predict(moved)
    assert len(list((left.folder / "contributions").iterdir())) == 2


def test_a_model_goes_on_after_a_withdrawal_and_its_record_tells_all(run, digits, tmp_path):
    first = run("fedridge", RIDGE | {"domains": "plain,slanted"})
    third = go_on(without(first, "plain"), tmp_path / "third", domains="tinted")
    shutil.rmtree(first.folder)
    assert same(third.weights, run("fedridge", RIDGE | {"domains": "slanted,tinted"}).weights)
    last = without(third, "slanted")
    assert same(last.weights, run("fedridge", RIDGE | {"domains": "tinted"}).weights)

    record = json.loads(cli("record", last.folder, "--json").stdout)
    told = [(event["action"], event["domains"]) for event in record["history"]]
    assert told == [
        ("trained", ["plain", "slanted"]),
        ("withdrew", ["plain"]),
        ("trained", ["tinted"]),
        ("withdrew", ["slanted"]),
    ]
    assert record["domains"] == ["tinted"]
    assert record["evaluation"] is None
    assert "withdrew plain" in (printed := cli("record", third.folder).stdout)
    assert "balanced accuracy" in printed
    assert cli("report", third.folder, "--html", tmp_path / "page.html", "--inspect", 0).exit_code == 0
    assert "withdrew plain" in (tmp_path / "page.html").read_text()
    with pytest.raises(UserError, match="nothing to resume"):
        go_on(None, last.folder, resume=True)


def test_a_source_leaves_the_other_sources_head(run):
    whole = run("fedridge-adapt", RIDGE)
    alone = run("fedridge-adapt", RIDGE | {"domains": "plain,tinted"})
    assert same(without(whole, "slanted").weights, alone.model("start"))
    assert same(without(whole, "tinted").weights, whole.model("start"))


def test_under_a_budget_only_what_was_released_is_used(run):
    whole = run("fedridge", TOGETHER | {"epsilon": 5})
    before, after = (
        load_groups(each.folder / "checkpoint.safetensors")[0] for each in (whole, without(whole, "plain"))
    )
    staying = [load_groups(path)[0]["statistics"] for path in whole.folder.parent.glob("*-plain/contributions/*")]
    torch.testing.assert_close(after["state/released"]["gram"], staying[0]["gram"] + staying[1]["gram"])
    assert after["state/noise"]["deviation"] == pytest.approx(before["state/noise"]["deviation"] * (2 / 3) ** 0.5)


def test_sites_leave_a_masked_run_with_their_own_sums_while_two_stay(sites):
    federation = sites(ONE_EACH)
    federation.configs["east"] = federation.configs["plain"] | {
        "site": "east",
        "state": str(federation.folder / "east"),
    }
    federation.with_defaults(min_shard=0)
    model = federation.run("fedridge", TOGETHER)
    with pytest.raises(UserError, match=r"Ask its administrator for the folder runs/run-\w+/contributions"):
        without(model, "slanted")

    def sums_of(site):
        return next(federation.folder.glob(f"{site}/runs/run-*/contributions"))

    with pytest.raises(UserError, match="does not hold the sums of slanted"):
        withdraw(model.folder, "slanted", federation.folder / "wrong", sums_of("plain"))
    for site in ("slanted", "east"):
        assert (
            cli(
                "withdraw",
                model.folder,
                "--domain",
                site,
                "--sums",
                sums_of(site),
                "--out",
                federation.folder / f"no-{site}",
            ).exit_code
            == 0
        )
        model = Finished(federation.folder / f"no-{site}")
    assert same(federation.run("fedridge", TOGETHER | {"sites": "plain,tinted"}, out="two").weights, model.weights)
    assert model.results["domains"] == ["plain", "tinted"]
    with pytest.raises(UserError, match="would be the own sums of tinted"):
        withdraw(model.folder, "plain", federation.folder / "last", sums_of("plain"))


def test_a_simulations_masked_sum_is_opened_only_by_task(run):
    with pytest.raises(UserError, match="would reveal them"):
        without(run("fedridge", TOGETHER | {"secure-aggregation": True}), "slanted")
    by_task = run("fedridge", RIDGE | {"secure-aggregation": True})
    assert same(without(by_task, "plain").weights, run("fedridge", RIDGE | {"domains": "slanted,tinted"}).weights)


@pytest.mark.parametrize(
    ("method", "settings"), [("finetune", {}), ("fedridge", RIDGE | {"keep-contributions": False})]
)
def test_any_other_run_gets_the_command_that_retrains_it(run, tmp_path, method, settings):
    whole = run(method, settings | {"engine": "inline"})
    refused = cli("withdraw", whole.folder, "--domain", "slanted", "--out", tmp_path / "new run")
    assert refused.exit_code == 2
    assert "must be retrained" in refused.stderr
    assert cli(*shlex.split(refused.stderr.splitlines()[-1])[1:]).exit_code == 0
    assert same(Finished(tmp_path / "new run").weights, run(method, settings | {"domains": "plain,tinted"}).weights)
    with pytest.raises(UserError, match="Did you mean 'slanted'"):
        without(whole, "slantet")


def test_a_domain_leaves_with_all_its_clients(run, tmp_path):
    cut = {"backbone": "random-conv", "scenario": "cross-silo", "clients-per-domain": 2, "min-shard": 0}
    withdraw(run("fedridge", cut).folder, "tinted", tmp_path / "without")
    expected = run("fedridge", cut | {"domains": "plain,slanted"}).weights
    torch.testing.assert_close(Finished(tmp_path / "without").weights, expected)
