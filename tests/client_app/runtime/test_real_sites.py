"""The protocol between the server and real sites, played in this process."""

import filecmp
import json
import re
import shutil
import stat
import subprocess
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from flwr.app import Array, Error, Message
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.config import config as config_module
from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.common.errors import RunError, UserError
from fedshift.common.models.pretrained import locate
from fedshift.common.privacy.keys import new_private_key, public_key_text, read_private_key
from fedshift.common.protocol.site_messages import trained_on
from fedshift.common.protocol.wire import pack, unpack
from fedshift.common.version import VERSION
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.partition import site_data
from fedshift.deploy.operator import bundles
from fedshift.deploy.server.registry import members
from fedshift.launch.engines.inline import InlineGrid
from fedshift.model.predict import Predictor
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.server_app.scenarios import adaptation
from fedshift.strategies import find_method
from tests.support.helpers import ROOT, Finished, Traffic, garbage, hub_backbone, same
from tests.support.inputs import put
from tests.support.programs import need_git
from tests.support.sites import ONE_EACH, TWO_AND_ONE


def test_a_site_joins_at_its_first_domain_and_keeps_what_retain_says():
    assert trained_on("abcde", "bce", "previous") == [[], ["b"], ["b", "c"], ["b", "c"], ["c", "e"]]
    assert trained_on("abc", "ac", "none") == [["a"], ["a"], ["c"]]


@pytest.mark.parametrize(
    ("holdings", "simulated"),
    [
        ({"client-0000": ["plain"], "client-0001": ["slanted"], "client-0002": ["tinted"]}, {"transition": 0}),
        ({"client-0000": ["plain", "slanted", "tinted"]}, {"transition": 1, "new-clients": 0}),
    ],
)
def test_incremental_sites_match_simulated_clients_with_the_same_shards(sites, run, holdings, simulated):
    """With a quota of one, both sample the same client."""
    quota = {"clients": 1, "clients-per-round": 1, "augment": "crop"}
    deployed, expected = sites(holdings).run("reffil", quota), run("reffil", quota | simulated)
    assert same(expected.weights, deployed.weights)
    assert deployed.results["steps"] == expected.results["steps"]


def test_the_closed_form_head_is_the_simulations_however_sites_hold_the_domains(sites, run):
    settings = {"backbone": "random-conv", "min-shard": 0}
    federation = sites(TWO_AND_ONE)
    assert same(run("fedridge", settings).weights, federation.run("fedridge", settings).weights)
    uploads = [entry["records"] for entry in federation.sent("a") if entry["stage"] == "upload"]
    assert [(record["kind"], record["shapes"]["sums"]) for (record,) in uploads] == [("statistics", [3, 32, 4])] * 2
    assert uploads[0][0]["bytes"] > 8 * 32 * 33 / 2


def test_a_flat_folder_is_the_target_and_gets_its_predictions(sites, run):
    federation = sites(ONE_EACH)
    for path in image_files(target := federation.data["tinted"]):
        path.rename(target / path.name)
    shutil.rmtree(target / "tinted")
    source = federation.data["plain"]
    for folder in list((source / "plain").iterdir()):  # and a source may have its classes at the top
        folder.rename(source / folder.name)
    (source / "plain").rmdir()
    finished = federation.run("fdac", {"target": None})
    assert same(run("fdac").weights, finished.weights)
    assert finished.results["target_accuracy"] is None
    (kept,) = (federation.folder / "tinted").glob("runs/*")
    assert len((kept / "predictions.csv").read_text().splitlines()) == 25
    assert Predictor(kept).classes == tuple("0123")
    assert not list((federation.folder / "plain").rglob("predictions.csv"))


def test_a_source_with_two_domains_is_one_source(sites):
    finished = sites(TWO_AND_ONE).run("pl", {"target": "slanted"}, intercept=(traffic := Traffic()))
    assert (finished.results["domains"], finished.results["target"]) == (["a", "b"], "b")
    assert set(traffic.of(stage="adapt")[0][1]) == {"weights", "source/a"}


def test_spellings_are_agreed_and_mismatches_explained(sites):
    federation = sites(ONE_EACH)
    for name, spelling in zip(ONE_EACH, ("back pack", "back pack", "BackPack"), strict=True):
        (federation.data[name] / name / "0").rename(federation.data[name] / name / spelling)
    assert federation.run("finetune", {"rounds": 1}).results["classes"] == ["1", "2", "3", "back pack"]
    with pytest.raises(UserError, match="Did you mean 'plain'"):
        federation.run("finetune", {"domains": "plane"}, out="other")
    for folder in list((federation.data["slanted"] / "slanted").iterdir()):
        folder.rename(folder.with_name(f"class {folder.name}"))
    with pytest.raises(UserError, match="slanted shares no class with the other sites"):
        federation.run("finetune", out="other")
    assert not (federation.folder / "other").exists()


def test_a_site_follows_its_own_config_and_not_the_server(sites, digits, tmp_path):
    federation = sites(ONE_EACH)
    with pytest.raises(UserError, match="takes no part in a simulation"):
        federation.run("finetune", {"engine": "inline", "data": str(digits)})
    with pytest.raises(UserError, match=r"(?s)plain, slanted, tinted cannot take part.*single images"):
        federation.run("fada", {"allow-per-image": True})
    with pytest.raises(UserError, match="did not come with the run"):
        federation.run(shutil.copy(ROOT / "examples/fedprox.py", tmp_path / "elsewhere.py").as_posix() + ":FedProx")
    federation.configs["plain"]["role"] = "source"
    with pytest.raises(UserError, match="only as a source"):
        federation.run("pl", {"target": "plain"})
    federation.configs["slanted"]["min-shard"], federation.configs["tinted"]["role"] = 20, "target"
    results = federation.run("fedridge", {"min-shard": 0}).results
    assert (results["withheld_images"], results["domains"]) == (19, ["plain", "slanted"])
    assert not any(entry.get("records") for entry in federation.sent("slanted"))
    assert list(results["evaluation"]["unscored_sites"]) == ["slanted"]
    assert (results["history"][-1]["sites"], results["history"][-1]["absent"]) == (["plain"], ["slanted"])
    assert results["history"][-1]["domains"] == ["plain"]


def test_file_names_stay_at_the_site(sites, capsys):
    federation = sites(ONE_EACH)
    (federation.data["plain"] / "plain/0/patient-123.png").touch()
    with pytest.raises(UserError, match="plain: its images cannot be read") as raised:
        federation.run("finetune")
    assert "patient-123" not in str(raised.value)
    assert "patient-123" in capsys.readouterr().err


def test_a_site_cannot_take_the_name_of_another(sites, monkeypatch):
    federation, listed = sites(TWO_AND_ONE), InlineGrid.get_nodes

    def swapped(grid):
        first, second = listed(grid)
        first.name, second.name = second.name, first.name
        return [first, second]

    monkeypatch.setattr(InlineGrid, "get_nodes", swapped)
    with pytest.raises(RunError, match="registered as a, but it calls itself b"):
        federation.run("finetune")


def inflated(message, reply):
    if message.metadata.message_type != "evaluate":
        return garbage(message, reply)
    reply.content["metrics"]["correct/slanted"] = 1000
    return reply


@pytest.mark.parametrize(
    "fault", [lambda *_: None, inflated, lambda message, reply: Message(Error(5, "gone\x1b[2J"), reply_to=message)]
)
def test_a_slow_garbled_or_dead_site_is_named_and_left_out_down_to_the_quorum(sites, fault):
    def intercept(message, reply):
        hit = message.content["config"]["client"] == "slanted" and message.content["config"].get("task") == 2
        return fault(message, reply) if hit else reply

    federation = sites(ONE_EACH)
    finished = federation.run("finetune", intercept=intercept)
    assert list(finished.metrics[-1]["stages"][0]["dropped"]) == ["slanted"]
    assert "\\u001b" not in str(finished.metrics)
    last = finished.results["steps"][-1]
    assert (list(last["unscored_sites"]), list(last["per_domain"])) == (["slanted"], ["plain", "tinted"])
    with pytest.raises(RunError, match=r"(?s)too few usable replies.*slanted"):
        federation.run("finetune", {"quorum": 1}, out="strict", intercept=intercept)


@pytest.mark.parametrize("damage", ["gram", "scalar", "withheld", "examples"])
def test_no_upload_can_end_the_run_or_spoil_the_sums(sites, damage):
    def intercept(message, reply):
        if message.content["config"].get("stage") == "upload" and message.content["config"]["client"] == "slanted":
            record = unpack(reply.content["statistics"])
            record["gram"] *= damage != "gram"
            reply.content["statistics"] = pack(record)
            if damage == "scalar":
                reply.content["statistics"]["float64"] = Array(np.array(1.0))
            elif damage != "gram":
                reply.content["metrics"][damage] = 1e30
        return reply

    federation = sites(ONE_EACH)
    finished = federation.run("fedridge-adapt", {"backbone": "random-conv", "quorum": 0.5}, intercept=intercept)
    alone = federation.run("fedridge-adapt", {"backbone": "random-conv", "sites": "plain,tinted"}, out="alone")
    assert list(finished.metrics[0]["stages"][0]["dropped"]) == ["slanted"]
    assert same(alone.weights, finished.weights)


def test_a_site_keeps_to_its_role_whatever_the_server_chooses(sites, monkeypatch):
    federation = sites(TWO_AND_ONE)
    federation.configs["b"]["role"] = "target"
    assert federation.run("pl", {"target": "slanted"}).results["target"] == "b"
    monkeypatch.setattr(adaptation, "_target", lambda reports, asked: "a")
    with pytest.raises(UserError, match="b takes part only as a target"):
        federation.run("pl", out="other")


def test_a_site_that_returns_has_its_state_and_one_with_other_images_is_refused(sites, run, capsys):
    federation = sites(ONE_EACH)

    def lose_the_target(message, reply):
        config = message.content["config"]
        if (config.get("round"), config.get("stage")) != (2, "adapt"):
            return reply
        del federation.grid.nodes[message.metadata.dst_node_id]

    with pytest.raises(RunError, match="tinted: it is offline"):
        federation.run("fdac", intercept=lose_the_target)
    changed = image_files(federation.data["tinted"])[0]
    original = changed.read_bytes()
    shutil.copy(image_files(federation.data["plain"])[0], changed)
    with pytest.raises(RunError, match="have changed since") as refusal:
        federation.run("fdac", resume=True)
    assert f"1 image with other pixels: tinted/0/{changed.name}" in capsys.readouterr().err
    assert changed.name not in str(refusal.value)
    changed.write_bytes(original)
    put(changed.parent, "added since.png")  # The site keeps to its listing.
    federation.configs = dict(reversed(federation.configs.items()))  # Each is now another node.
    assert same(run("fdac").weights, federation.run("fdac", resume=True).weights)


def test_a_new_site_continues_a_finished_run(sites, run):
    federation, settings = sites(ONE_EACH), {"backbone": "random-conv", "min-shard": 0}
    first = federation.run("fedridge", settings | {"sites": "plain,slanted"})
    values = {"init-from": str(first.folder), "engine": "deployment", "sites": "plain,slanted,tinted"}
    values["secure-aggregation"] = False
    results = serve(
        federation.grid, plan(gather(None, values, first.folder.with_name("on"), False), find_method), Observer()
    )
    expected = run("fedridge", settings)
    assert same(expected.weights, Finished(first.folder.with_name("on")).weights)
    assert results["steps"] == expected.results["steps"]


def deploy(*words):
    return CliRunner().invoke(app, ["deploy", *map(str, words)])


def test_the_operator_has_no_sites_private_key_and_each_bundle_only_its_own_secret(tmp_path):
    assert deploy("init", tmp_path, "--host", "fl.example.org", "--sites", "a, b").exit_code == 0
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size < 10**5]
    private = [str(path.relative_to(tmp_path)) for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(private) == ["authority/ca.key", "server/server.key"]
    invitation = (tmp_path / "sites/a/invitation.key").read_bytes().strip()
    assert [path.parent.name for path in files if invitation in path.read_bytes()] == ["a"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.key")} == {0o600}
    assert "not an empty folder" in deploy("init", tmp_path, "--host", "h", "--sites", "c").output


def test_a_revoked_site_stays_out_and_its_key_cannot_come_back(tmp_path):
    bundles.create(tmp_path / "f", "h", 8443, ["a"])
    (tmp_path / "key").write_bytes(new_private_key())
    (key := tmp_path / "b.pub").write_text(public_key_text(read_private_key(tmp_path / "key").public_key()))
    assert deploy("add", tmp_path / "f", "b", "--public-key", key).exit_code == 0
    (pinned := tmp_path / "f/sites/a/peers").mkdir()
    shutil.copy(key, pinned)
    assert deploy("revoke", tmp_path / "f", "b").exit_code == 0
    assert not list(pinned.iterdir())
    shutil.copy(key, tmp_path / "f/server/sites")  # as an old copy of the bundle would
    assert list(members(tmp_path / "f/server")) == ["a"]
    assert "in use here" in deploy("add", tmp_path / "f", "c", "--public-key", key).output


def test_a_sites_volume_does_not_depend_on_its_folder_and_no_two_federations_share_one(tmp_path):
    for name in ("first", "second"):
        bundles.create(tmp_path / name, "h", 8443, ["St.Mary"])
    texts = [(tmp_path / name / "sites/St.Mary/compose.yaml").read_text() for name in ("first", "second")]
    assert len({re.search(r"^name: (fedshift-st-mary-[0-9a-f]{8}) ", text, re.M)[1] for text in texts}) == 2


def test_git_takes_no_key(tmp_path):
    need_git()
    assert deploy("init", tmp_path / "federation", "--host", "h", "--sites", "a").exit_code == 0
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    added = subprocess.check_output(["git", "add", "--dry-run", "."], cwd=tmp_path, text=True)
    assert "site.toml" in added
    assert ".key" not in added


@pytest.mark.parametrize(("host", "names"), [("h", "a,A"), ("h", "../a"), ("h", ","), ("h:8443", "a"), ('h"', "a")])
def test_bad_names_write_nothing(tmp_path, host, names):
    assert deploy("init", tmp_path / "new", "--host", host, "--sites", names).exit_code == 2
    assert not (tmp_path / "new").exists()


def test_a_site_lists_its_images_and_builds_its_backbone_once_per_run(sites, monkeypatch, tiny_vit):
    listing, building = Mock(wraps=site_data.list_site), Mock(wraps=config_module.build_backbone)
    monkeypatch.setattr(site_data, "list_site", listing)
    monkeypatch.setattr(config_module, "build_backbone", building)
    federation = sites(ONE_EACH)
    for config in federation.configs.values():
        config["backbones"] = str(Path(tiny_vit["backbone"]).parent)
    federation.run("fdac", tiny_vit)
    assert (listing.call_count, building.call_count) == (3, 3 + 1)  # The server builds it too.


def test_another_version_is_recorded_and_another_protocol_is_refused(sites, caplog):
    def claiming(**claims):
        def intercept(message, reply):
            if message.content["config"]["client"] == "b" and "report" in reply.content.config_records.get(
                "config", {}
            ):
                reply.content["config"]["report"] = json.dumps(json.loads(reply.content["config"]["report"]) | claims)
            return reply

        return intercept

    federation = sites(TWO_AND_ONE)
    results = federation.run("finetune", intercept=claiming(version="7.1")).results
    assert results["site_versions"] == {"a": VERSION, "b": "7.1"}
    assert "but b runs 7.1" in caplog.text
    with pytest.raises(RunError, match=r"b: The site runs fedshift 8\.0 \(protocol 99\)"):
        federation.run("finetune", out="other", intercept=claiming(version="8.0", protocol=99))


@pytest.mark.system
def test_the_default_backbone_is_packed_is_found_by_its_name_and_reaches_later_sites(tmp_path, monkeypatch):
    original = hub_backbone("dinov2-small")
    assert deploy("init", tmp_path, "--host", "h", "--sites", "a").exit_code == 0
    assert deploy("add", tmp_path, "b").exit_code == 0
    for bundle in ("server", "sites/a", "sites/b"):
        monkeypatch.setenv("FEDSHIFT_BACKBONES", str(tmp_path / bundle / "backbones"))
        copy = locate("facebook/dinov2-small")
        assert copy.is_relative_to(tmp_path / bundle)
        assert filecmp.cmp(copy / "model.safetensors", original / "model.safetensors", shallow=False)


def test_a_site_reads_its_files_by_its_own_settings_and_shows_the_names_that_it_sends(sites, capsys):
    federation = sites(TWO_AND_ONE)
    shutil.rmtree(data := federation.data["b"])
    put(data, *(f"{label}/patient-{label}{n}/scan.png" for label in "0123" for n in range(3)), "0/patient-00/scan.npy")
    with pytest.raises(UserError, match="b: its images cannot be read"):
        federation.run("finetune", {"layout": "domain/class"})
    federation.configs["b"]["layout"] = "class"
    assert federation.run("finetune").results["unused_images"] == 1
    assert "the domain b, with the classes 0, 1, 2, 3" in capsys.readouterr().out
    assert "patient" not in json.dumps(federation.sent("b"))
