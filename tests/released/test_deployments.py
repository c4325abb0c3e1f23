"""The bundles and the sites' state of every release go on serving."""

import json

import pytest

from fedshift.common.errors import UserError
from fedshift.common.privacy.keys import read_public_key
from fedshift.common.protocol.enrolment import Enrolment
from fedshift.deploy.operator import bundles
from fedshift.deploy.server.registry import members
from tests.support.defaults import change_every_default
from tests.support.helpers import Finished, assert_close

NO_POLICY = {"secure_aggregation": False, "max_epsilon": None}  # The sites took up theirs after the stopped run began.
PRIVATE = {"engine": "deployment", "sites": "north,south,west", "method": "fedridge", "scenario": "cross-silo"}
PRIVATE |= {"backbone-width": 4, "image-size": 16, "secure-aggregation": True}


def test_the_bundles_open_as_strict_ones_with_their_keys_and_take_another_site(study):
    north = study.site("north")
    assert (north.server, north.node.strict, north.node.min_shard) == ("localhost:8443", True, 10)
    assert north.node.keyring.key().public_key() == read_public_key(study / "federation/server/sites/north.pub")
    bundles.add(study / "federation", "east")
    assert list(members(study / "federation/server")) == ["east", "north", "south", "west"]


def test_sites_json_says_which_release_each_site_ran(study):
    reports = Enrolment.read(study / "stopped/deployed/sites.json").reports
    assert {name: report.version for name, report in reports.items()} == dict.fromkeys(reports, study.version)


@pytest.mark.runs
@pytest.mark.parametrize("has_other_defaults", [False, True])
def test_a_stopped_run_resumes_from_the_sites_state(study, monkeypatch, has_other_defaults):
    if has_other_defaults:
        change_every_default(monkeypatch)
    resumed = study.carry_out("stopped/deployed", resume=True, policy=NO_POLICY)
    assert_close(resumed.weights, Finished(study / "runs/deployed").weights)
    kept = study / "state/west/runs" / Enrolment.read(resumed.folder / "sites.json").run
    assert len((kept / "predictions.csv").read_text().splitlines()) == 1 + 24


def test_a_site_remembers_its_spent_budget(latest):
    assert "It has spent ε = 12.3 of its budget of 20" in latest.site("north").describe_policy()[-1]


@pytest.mark.runs
def test_a_new_run_adds_to_the_ledgers_and_cannot_pass_the_budget(latest):
    def ledgers():
        return {path.stem: json.loads(path.read_text()) for path in (latest / "state/north/privacy").glob("*.json")}

    before = ledgers()
    with pytest.raises(UserError, match=r"would pass its privacy budget: it has spent ε = 12\.3 of 20"):
        latest.carry_out("greedy", resume=False, epsilon=16, **PRIVATE)
    latest.carry_out("modest", resume=False, epsilon=1, **PRIVATE)
    after = ledgers()
    assert after["salt"] == before["salt"]
    assert after["budget"]["releases"].items() > before["budget"]["releases"].items()
    assert after["sums"]["by_place"].items() > before["sums"]["by_place"].items()
    assert after["budget"]["format_version"] == 2
