"""A site chooses its code, and keeps to its policy."""

import io
import shutil
import sys
import zipfile

import pytest

from fedshift.client_app.node import Node
from fedshift.common.errors import RunError, UserError
from fedshift.deploy.approval import SHIMS, approve, vet
from fedshift.deploy.site_bundle import SiteBundle
from tests.support.helpers import ROOT, configure
from tests.support.inputs import cli
from tests.support.sites import ONE_EACH, TWO_AND_ONE

METHOD = ROOT / "examples/fedprox.py"


def archive(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        for name, text in ({"pyproject.toml": b"", **SHIMS} | files).items():
            zipped.writestr(name, text)
    return content.getvalue()


def test_only_approved_files_are_unpacked(tmp_path):
    code = METHOD.read_bytes()
    assert not list(vet(archive({}), tmp_path, tmp_path).iterdir())
    with pytest.raises(UserError, match="has not approved 'fedprox"):
        vet(archive({"fedprox.py": code}), tmp_path, tmp_path)
    approve(tmp_path, METHOD)
    assert [path.name for path in vet(archive({"fedprox.py": code}), tmp_path, tmp_path).iterdir()] == ["fedprox.py"]
    for files in [
        {"fedprox.py": code + b"\n"},
        {"fedprox.py": code, "helper.py": b""},
        {"job_client.py": b"import os"},
        {"../fedprox.py": code},
        {"fedprox.pth": code},
        {"pyproject.toml": bytes(2**21)},
    ]:
        with pytest.raises(UserError, match="it is strict"):
            vet(archive(files), tmp_path, tmp_path)


def test_no_setting_makes_a_strict_site_import_download_or_read_anything_else(tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    shutil.copy(METHOD, code)
    shutil.copy(METHOD, tmp_path / "other.py")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    node = Node(site="a", data=tmp_path, state=tmp_path, strict=True, code=code, backbones=tmp_path / "backbones")
    asked = configure(method="fedavg", engine="deployment", compile=True).as_table()
    assert node.overrule(asked | {"method": "/x/fedprox.py:FedProx"})["method"] == f"{code}/fedprox.py:FedProx"
    assert node.overrule(asked)["compile"] is False and "data" not in node.overrule(asked | {"data": "/etc"})
    for change in [
        *({"method": name} for name in ("other:FedProx", "an-entry-point", "other.py:FedProx", "../other.py:FedProx")),
        {"method": f"/{tmp_path}/other.py:FedProx"},
        *({"backbone": name} for name in ("dinov2-small", "someone/model", str(tmp_path), "..")),
    ]:
        with pytest.raises(UserError):
            node.overrule(asked | change)


def test_a_strict_site_calls_only_the_stages_of_its_method(sites):
    def another_stage(message):
        if message.metadata.message_type == "train":
            message.content["config"]["stage"] = "update"

    with pytest.raises(RunError, match="fedavg has no stage 'update'"):
        sites(TWO_AND_ONE).with_keys(strict=True).run("fedavg", alter=another_stage)


@pytest.mark.parametrize(
    ("policy", "settings", "reason"),
    [
        ({"methods": "fedridge,fedbn"}, {}, "only the methods fedridge, fedbn"),
        ({"secure_aggregation": True}, {}, "requires secure aggregation"),
        ({"min_group": 3}, {"secure-aggregation": True}, "requires groups of 3"),
        ({}, {"secure-aggregation": True, "clear": "scores"}, "does not list 'scores'"),
    ],
)
def test_a_run_against_the_policy_is_refused_with_the_reason(sites, policy, settings, reason):
    with pytest.raises(UserError, match=reason):
        sites(TWO_AND_ONE).with_keys(**policy).run("fedavg", settings)


def test_being_named_the_target_does_not_unmask_a_site(sites):
    federation = sites(ONE_EACH).with_keys(secure_aggregation=True)
    settings = {"backbone": "random-conv", "secure-aggregation": True}
    with pytest.raises(RunError, match="must not go unprotected"):
        federation.run("fedridge-adapt", settings)
    federation.configs["tinted"]["clear"] = "weights,scores"
    assert federation.run("fedridge-adapt", settings, resume=True).results["target_accuracy"] is not None


def test_init_writes_the_policy_and_the_peers_and_later_sites_get_both(tmp_path):
    assert cli("deploy", "init", tmp_path, "--host", "h", "--sites", "a,b", "--strict").exit_code == 0
    assert cli("deploy", "add", tmp_path, "c").exit_code == 0
    read = [SiteBundle.read(tmp_path / "sites" / name, tmp_path, tmp_path) for name in "abc"]
    assert all(bundle.node.strict for bundle in read) and len(read[0].describe_keys()) == 3
    assert read[0].describe_keys() == read[1].describe_keys() == read[2].describe_keys()
    assert cli("deploy", "approve", tmp_path / "server", METHOD).exit_code == 2
    assert "runs whatever code" in Node(site="a", data=tmp_path, state=tmp_path).describe()[0]
