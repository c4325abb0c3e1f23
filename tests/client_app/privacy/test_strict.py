"""A site chooses its code, and keeps to its policy."""

import io
import shutil
import sys
import zipfile
from unittest.mock import Mock

import pytest

from fedshift.client_app.privacy.approvals import Approvals
from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.errors import RunError, UserError
from fedshift.deploy.operator import bundles
from fedshift.deploy.site.run_code import SHIMS, vet
from fedshift.deploy.site.site_bundle import SiteBundle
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
    code, approvals = METHOD.read_bytes(), Approvals(tmp_path)
    assert not list(vet(archive({}), approvals, tmp_path).iterdir())
    with pytest.raises(UserError, match="has not approved 'fedprox"):
        vet(archive({"fedprox.py": code}), approvals, tmp_path)
    approvals.approve(METHOD)
    brought = archive({"fedprox.py": code})
    (vet(brought, approvals, tmp_path) / "left_by_an_earlier_run.py").touch()
    assert [path.name for path in vet(brought, approvals, tmp_path).iterdir()] == ["fedprox.py"]
    for files in [
        {"fedprox.py": code + b"\n"},
        {"fedprox.py": code, "helper.py": b""},
        {"job_client.py": b"import os"},
        {"../fedprox.py": code},
        {"fedprox.pth": code},
        {"pyproject.toml": bytes(2**21)},
    ]:
        with pytest.raises(UserError, match=r"it is strict|more than a method's file"):
            vet(archive(files), approvals, tmp_path)


def test_an_approval_does_not_travel_with_a_bundle_and_is_shown(tmp_path):
    bundles.create(tmp_path / "operator", "h", 8443, ["a"])
    assert cli("deploy", "approve", tmp_path / "operator/sites/a", METHOD).exit_code == 0
    bundle = shutil.copytree(tmp_path / "operator/sites/a", tmp_path / "site")
    assert "No outside code is approved." in SiteBundle.read(bundle, tmp_path, tmp_path).describe_policy()
    assert cli("deploy", "approve", bundle, f"{METHOD}:FedProx").exit_code == 0
    assert "Approved: fedprox.py:FedProx" in SiteBundle.read(bundle, tmp_path, tmp_path).describe_policy()[-1]


def test_no_setting_makes_a_strict_site_import_download_or_read_anything_else(tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    shutil.copy(METHOD, code)
    shutil.copy(METHOD, tmp_path / "other.py")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    node = SiteConfig(
        site="a", data=tmp_path, state=tmp_path, bundle=tmp_path, code=code, backbones=tmp_path / "backbones"
    )
    Approvals(tmp_path).approve(METHOD)
    asked = configure(method="fedavg", engine="deployment", compile=True, backbone="resnet10").as_table()
    assert node.overrule(asked | {"method": "/x/fedprox.py:FedProx"})["method"] == f"{code}/fedprox.py:FedProx"
    assert node.overrule(asked)["compile"] is False
    assert "data" not in node.overrule(asked | {"data": "/etc"})
    for change in [
        *({"method": name} for name in ("other:FedProx", "an-entry-point", "other.py:FedProx", "../other.py:FedProx")),
        {"method": f"/{tmp_path}/other.py:FedProx"},
        {"method": "fedprox.py:AnotherName"},
        {"backbone": "fedprox.py:Options"},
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
        ({"secure_aggregation": True}, {"secure-aggregation": "auto"}, "requires secure aggregation"),
        ({}, {"image-size": 2048}, "an image-size of at most 512"),
        ({"max_cache_gb": 1e-6}, {}, "would pass its max-cache-gb"),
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


@pytest.mark.parametrize("flags", [[], ["--strict"]])
def test_every_site_is_strict(tmp_path, flags, monkeypatch):
    monkeypatch.setattr("fedshift.deploy.operator.backbones.pack_backbone", Mock(side_effect=UserError("no network")))
    made = cli("deploy", "init", tmp_path, "--host", "h", "--sites", "a", *flags)
    assert "cannot be downloaded here" in made.output
    assert cli("deploy", "add", tmp_path, "b").exit_code == 0
    assert all(SiteBundle.read(tmp_path / "sites" / name, tmp_path, tmp_path).node.strict for name in "ab")
    assert cli("deploy", "approve", tmp_path / "server", METHOD).exit_code == 2


@pytest.mark.parametrize(
    "policy", ["max-epsilon = 1", "secure-aggregation = true", 'methods = ["fedavg"]', "min-group = 5"]
)
def test_a_site_that_opts_out_is_warned_and_can_have_no_policy(tmp_path, policy):
    bundles.create(tmp_path, "h", 8443, ["a"])
    file = tmp_path / "sites/a/site.toml"
    file.write_text(file.read_text().replace("strict = true", "strict = false"))
    assert "runs whatever code" in SiteBundle.read(file.parent, tmp_path, tmp_path).describe_policy()[0]
    file.write_text(f"{file.read_text()}{policy}\n")
    with pytest.raises(UserError, match="protects nothing with strict = false"):
        SiteBundle.read(file.parent, tmp_path, tmp_path)
