"""Flower apps of the user's own, with the ServerApp and the ClientApp in this process."""

import ast
import importlib
import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
from flwr.cli.build import build_fab_from_disk
from flwr.cli.config_utils import load_and_validate
from flwr.client import mod as legacy
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, arrays_size_mod, fixedclipping_mod, message_size_mod

from fedshift import UserError, strategies
from fedshift.common.protocol.wire import unpack
from fedshift.common.storage.files import state_home
from fedshift.flower import client_app
from tests.support.flower_apps import EXAMPLE, TWINS, AppGrid, run_app, twin_data
from tests.support.helpers import ROOT, Finished, same, short_settings

pytestmark = pytest.mark.runs
SMOOTH = "smooth_reffil/method.py:SmoothRefFiL"


@pytest.fixture
def simulate(digits, tmp_path):
    def start(method, mods=(), settings=None, **grid):
        settings = short_settings(method, {"data": digits, "rounds": 1} | (settings or {}))
        return run_app(AppGrid([{"partition-id": 0}], mods, **grid), settings, tmp_path / "app")

    return start


@pytest.fixture
def deploy(tmp_path):
    def start(configs, method="fedavg", settings=None, **more):
        settings = short_settings(method, {"rounds": 1} | (settings or {}))
        configs = [{"threads": 1} | {key: str(value) for key, value in config.items()} for config in configs]
        return run_app(AppGrid(configs), settings, tmp_path / "app", **more)

    return start


def test_every_built_in_method_can_be_imported_and_type_checkers_see_it():
    tree = ast.parse((ROOT / "strategies/__init__.py").read_text())
    checked = {alias.asname for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    for name in filter(strategies.is_built_in, strategies.method_references()):
        method = strategies.find_method(name)
        assert getattr(strategies, method.__name__) is method
        assert method.__name__ in checked
    with pytest.raises(ImportError):
        from fedshift.strategies import Reffil  # noqa: F401


def test_importing_one_method_loads_no_other():
    script = "import sys; from fedshift.strategies import FDAC; print([m for m in sys.modules if 'reffil' in m])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_example_subclass_is_reffil_but_for_its_own_term(run):
    parent = run("reffil").weights
    assert not same(parent, run(f"{EXAMPLE}/{SMOOTH}").weights)
    without = run(f"{EXAMPLE}/{SMOOTH}", {"smoothing": 0}).weights
    learnt = [name for name in parent if "running" not in name and "tracked" not in name]
    torch.testing.assert_close([without[name] for name in learnt], [parent[name] for name in learnt])


def test_the_example_meets_the_hubs_rules():
    publish = importlib.import_module("flwr.cli.app_cmd.publish")
    config, warnings = load_and_validate(EXAMPLE / "pyproject.toml")
    assert (warnings, config["tool"]["flwr"]["app"]["fab-format-version"]) == ([], 1)
    publish._validate_app_name(EXAMPLE.name, "its folder")
    publish._validate_description(config["project"]["description"])
    publish._validate_files(files := publish._collect_file_paths(EXAMPLE))
    assert {"LICENSE", "README.md", "method.py"} <= {file.name for file in files}
    assert build_fab_from_disk(EXAMPLE)


@pytest.mark.parametrize("method", ["reffil", "fdac"])
def test_the_size_mods_log_and_change_no_weight(simulate, run, caplog, method):
    with caplog.at_level(logging.INFO, "flwr"):
        finished = simulate(method, [message_size_mod, arrays_size_mod])
    assert "Outgoing message size" in caplog.text
    assert "Total array elements sent" in caplog.text
    assert same(run(method, {"rounds": 1}).weights, finished.weights)


def test_a_refusal_keeps_its_reason_under_a_mod_that_reads_every_reply(simulate, tmp_path):
    with pytest.raises(UserError, match="nowhere"):
        simulate("fedavg", [message_size_mod], {"data": tmp_path / "nowhere"})


def test_mods_run_in_order_and_can_change_a_tensor_by_its_name(simulate):
    def filling(value):
        def mod(message, context, call_next):
            reply = call_next(message, context)
            if message.metadata.message_type == "train":
                weights = reply.content["weights"].to_torch_state_dict()
                changed = {name: tensor.fill_(value) for name, tensor in weights.items() if name.endswith("bias")}
                reply.content["weights"] = type(reply.content["weights"])(weights | changed)
            return reply

        return mod

    weights = simulate("fedavg", [filling(0.25), filling(0.5)]).weights
    assert {value for name in weights if name.endswith("bias") for value in weights[name].flatten().tolist()} == {0.25}


@pytest.mark.parametrize("sensitivity", [0, 0.01])
def test_local_dp_clips_and_adds_its_noise(simulate, sensitivity):
    changes = []

    def see(message, reply):
        if message.metadata.message_type == "train":
            before, after = (unpack(each.content["weights"]) for each in (message, reply))
            changes.append(torch.cat([(after[name] - before[name]).flatten() for name in before]))
            assert "loss" not in reply.content["metrics"]

    assert simulate("fedavg", [LocalDpMod(0.01, sensitivity, 10, 1e-5)], see=see).results["status"] == "completed"
    assert len(changes) == 3
    for change in changes:
        if sensitivity:  # σ = 0.01 √(2 ln 125,000) / 10
            assert change.std().item() == pytest.approx(0.004845, rel=0.05)
        else:
            assert change.norm().item() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("method", "settings", "reason"),
    [
        ("reffil", {}, "'lpg' would leave without"),
        ("fedridge", {"backbone": "random-conv"}, "is sent none"),
        ("fedavg", {"secure-aggregation": True}, "plain weights alone"),
    ],
)
def test_local_dp_is_refused_where_it_would_not_cover_the_reply(simulate, method, settings, reason):
    with pytest.raises(UserError, match=reason):
        simulate(method, [LocalDpMod(1, 1, 1, 1e-5)], settings)


@pytest.mark.parametrize(
    ("mod", "reason"),
    [
        (fixedclipping_mod, "ServerSideFixedClipping"),
        (adaptiveclipping_mod, "ServerSideAdaptiveClipping"),
        (legacy.secaggplus_mod, "secure-aggregation=true"),
        (legacy.secagg_mod, "secure-aggregation=true"),
        (legacy.LocalDpMod(1, 1, 1, 1e-5), "flwr.clientapp.mod"),
        (LocalDpMod, "or an instance"),
    ],
)
def test_a_mod_that_cannot_work_is_refused_with_the_reason(mod, reason):
    with pytest.raises(UserError, match=reason):
        client_app([mod])


def test_a_run_that_fails_before_training_leaves_its_results_and_can_be_tried_again(simulate, tmp_path):
    for wrong, reason in [({"rouns": 1}, "rouns"), ({"data": tmp_path / "nowhere"}, "nowhere")]:
        with pytest.raises(UserError):
            simulate("fedavg", settings=wrong)
        assert Finished(tmp_path / "app").results["status"] == "failed"
        assert reason in Finished(tmp_path / "app").results["reason"]
    results = simulate("fedavg").results
    with pytest.raises(UserError, match="already holds a run"):
        simulate("fedavg")
    assert (results["status"], Finished(tmp_path / "app").results) == ("completed", results)


def test_a_failure_is_not_written_among_other_files(simulate, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/results.json").write_text("mine")
    with pytest.raises(UserError, match="not an empty folder"):
        simulate("fedavg")
    assert (tmp_path / "app/results.json").read_text() == "mine"


@pytest.mark.parametrize("method", [*TWINS, SMOOTH])
def test_nodes_with_data_give_the_simulations_weights(deploy, run, digits, tmp_path, monkeypatch, method):
    monkeypatch.syspath_prepend(EXAMPLE)
    configs = [{"data": data, "site": name} for name, data in twin_data(digits, tmp_path / "data").items()]
    shared, simulated = TWINS.get(method, TWINS["reffil"])
    method = f"{EXAMPLE}/{method}" if method == SMOOTH else method
    expected = run(method, shared | simulated | {"data": str(tmp_path / "data")})
    assert same(expected.weights, deploy(configs, method, shared).weights)


def test_data_alone_makes_a_site_that_is_named_after_it(deploy, own_digits):
    configs = [{"data": folder, "partition-id": 0, "num-partitions": 3} for folder in sorted(own_digits.iterdir())]
    results = deploy(configs).results
    assert results["domains"] == list(results["site_versions"]) == ["plain", "slanted", "tinted"]
    assert any("the server sees each site's own records" in warning for warning in results["warnings"])
    sent = [json.loads(line) for log in state_home().glob("supernodes/*/sent.jsonl") for line in log.open()]
    assert any(entry["stage"] == "train" for entry in sent)
    assert deploy(configs, resume=True).results["status"] == "completed"


def test_nodes_that_cannot_be_sites_stop_the_run_with_the_cause(deploy, own_digits, tmp_path):
    plain = {"data": own_digits / "plain"}
    person = shutil.copytree(own_digits / "tinted", tmp_path / "Olga Ivanova")
    for configs, cause in [
        ([{"data-path": own_digits}], "No SuperNode has data"),
        ([plain, {}], "SuperNode 3: its node config has no `data`"),
        ([plain, plain], "Several SuperNodes are called plain"),
        ([{"data": tmp_path / "nowhere"}], "does not exist on its machine"),
        ([plain | {"min-shards": 3}], "min-shards"),
        ([{"data": person}], "has no `site`"),
    ]:
        with pytest.raises(UserError, match=cause):
            deploy(configs)
        assert Finished(tmp_path / "app").results["status"] == "failed"
    assert list(deploy([plain, {}], sites="plain").results["site_versions"]) == ["plain"]
