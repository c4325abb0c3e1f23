"""A deployment as real processes over TLS on loopback, started with the commands in the compose files."""

import csv
import json
import multiprocessing
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from helpers import ROOT, Finished, fedshift, same, set_flags, short_run, short_settings
from rig import Rig, compose_services, copy_domains, wait_for

from fedshift.deploy import bundles, executor
from fedshift.deploy.keys import new_site_key
from fedshift.launch.supervisor import PRIVACY_SWITCHES
from fedshift.predict import Predictor

pytestmark = pytest.mark.xdist_group("deployment")
DOMAINS = ("plain", "slanted", "tinted")


@pytest.fixture(scope="module", autouse=True)
def programs():
    if missing := [name for name in ("docker-compose", "nginx") if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{' and '.join(missing)} not on the PATH")


@pytest.fixture(scope="module")
def rig(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with Rig(folder, copy_domains(digits, folder / "data", {name: [name] for name in DOMAINS})) as rig:
        yield rig


def test_the_demo_compose_file_is_valid_and_its_setup_fills_its_volumes(tmp_path):
    services = compose_services(ROOT / "docker-compose.yml", ROOT / "docker-compose.gpu.yml")
    setup = services.pop("setup")
    assert fedshift(*[tmp_path if word == "/demo" else word for word in setup["command"][1:]]).returncode == 0
    filled = {mount["source"]: tmp_path / mount["target"].removeprefix("/demo/") for mount in setup["volumes"]}
    assert fedshift("deploy", "demo", tmp_path, "--host", "server").returncode == 0  # as at a second start
    assert "--method" in services.pop("first-run")["command"] and "ports" not in services["server"]
    for name, service in services.items():
        mounts = {mount["target"]: mount for mount in service["volumes"]}
        assert all(mount["source"].startswith(name) for mount in mounts.values())
        assert [target for target, mount in mounts.items() if not mount.get("read_only")] == ["/state"]
        assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
        keys = [path.name for path in filled[mounts["/bundle"]["source"]].rglob("*.key")]
        assert keys == ["server.key" if name == "server" else "site.key"]
        if name != "server":
            assert any(filled[mounts["/data"]["source"]].glob("*/*/*.png"))
            assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    bundle = filled["site-a-bundle"]
    assert "deploy" in compose_services(bundle / "compose.yaml", bundle / "compose.gpu.yaml")["site"]


def test_a_message_that_never_arrives_whole_does_not_hold_up_the_next(monkeypatch, tmp_path):
    def run_clientapp(address, token, **options):
        if token == "cut-off":
            wait_for((tmp_path / "next").exists, 30)
        (tmp_path / token).touch()

    tasks = iter(SimpleNamespace(token=token) for token in ("cut-off", "next"))
    supernode = SimpleNamespace(AcquireTask=lambda request: next(tasks))
    monkeypatch.setattr(executor.RuntimeHttpClient, "from_server_address", lambda **options: supernode)
    monkeypatch.setattr(executor, "run_clientapp", run_clientapp)
    monkeypatch.setattr(executor, "_SLOW_IMPORTS", ())
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with pytest.raises(StopIteration):
        executor.serve_messages("unused", os.getppid())
    for process in multiprocessing.active_children():
        process.join(60)
    assert {path.name for path in tmp_path.iterdir()} == {"cut-off", "next"}


def test_a_deployed_run_matches_the_simulation_and_the_target_keeps_its_model(rig, digits, tmp_path):
    """The method is a file that only the server has."""
    method = shutil.copy(ROOT / "examples/min_entropy.py", tmp_path) + ":MinEntropy"
    settings = short_settings("pl", {"method": method, "rounds": 1})
    submitted = rig.submit("--out", "runs/first", *set_flags(settings))
    printed = submitted.communicate(timeout=600)[0]
    assert submitted.returncode == 0, printed
    deployed = Finished(rig.server.mounts["/state"] / "runs/first")
    simulated = short_run(method, settings | {"data": str(digits)}, tmp_path / "simulated")
    assert same(simulated.weights, deployed.weights) and "round 1/1" in printed
    assert deployed.results["target_accuracy"] == simulated.results["target_accuracy"]

    state = rig.sites["tinted"].mounts["/state"]
    (kept,) = state.glob("runs/first-*")
    rows = list(csv.DictReader((kept / "predictions.csv").open()))
    assert [row["label"] for row in rows] == [p.label for p in Predictor(kept).predict([Path(r["path"]) for r in rows])]
    assert len(rows) == 24 and not list(rig.server.mounts["/state"].rglob("*.png"))
    sent = [json.loads(line) for line in (state / "sent.jsonl").read_text().splitlines()]
    assert [entry["stage"] for entry in sent] == ["query", "adapt", "evaluate", "query.deliver"]
    assert all(service.is_healthy() for service in (rig.server, *rig.sites.values()))


def test_a_site_can_neither_submit_a_run_nor_register_a_node(rig, tmp_path):
    bundle = rig.deployment / "sites" / "plain"
    listening = [c.laddr for p in rig.server.processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {address.port for address in listening if address.ip != "127.0.0.1"} == {rig.port}

    (tmp_path / "config.toml").write_text(
        f'[superlink.ours]\naddress = "localhost:{rig.port}"\nroot-certificates = "{bundle / "ca.crt"}"\n'
    )
    (tmp_path / "new.pub").write_bytes(new_site_key(tmp_path / "new"))
    (app := tmp_path / "app").mkdir()
    (app / "empty.py").write_text("app = None\n")
    (app / "pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "site"\n'
        '[tool.flwr.app.components]\nserverapp = "empty:app"\nclientapp = "empty:app"\n'
    )
    for words in (["run", app, "ours"], ["supernode", "register", tmp_path / "new.pub", "ours"]):
        env = os.environ | PRIVACY_SWITCHES | {"FLWR_HOME": str(tmp_path)}
        flwr = Path(sys.executable).with_name("flwr")
        done = subprocess.run([flwr, *words], env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode != 0 and "403" in done.stdout + done.stderr, done.stdout + done.stderr

    with httpx.Client(verify=ssl.create_default_context(cafile=bundle / "ca.crt"), trust_env=False) as site:
        for route in ("control/start-run", "fleet/register-node", "runtime/get-nodes"):
            assert site.post(f"https://localhost:{rig.port}/v1/{route}").status_code == 403
        assert site.post(f"https://localhost:{rig.port}/v1/fleet/pull-messages").status_code != 403
    assert set(rig.status()) >= set(DOMAINS) and len(rig.status()) <= 4


def test_added_sites_get_in_and_unregistered_and_revoked_ones_do_not(rig, tmp_path):
    def refused(service):
        wait_for(lambda: service.starts > 1 or service.process.poll() is not None)
        service.stop()
        return "SuperNode ID" not in service.log.read_text() and "Starting Flower SuperNode" in service.log.read_text()

    stranger = Path(shutil.copytree(rig.deployment / "sites" / "plain", tmp_path / "stranger"))
    (stranger / "site.key").unlink()
    new_site_key(stranger / "site.key")
    (stranger / "site.toml").write_text((stranger / "site.toml").read_text().replace("threads = 1\n", ""))
    unregistered = rig.start_site("stranger", stranger, rig.data["plain"])

    bundle = bundles.add(rig.deployment, "late")
    copy = Path(shutil.copytree(bundle, tmp_path / "copy"))
    wait_for(lambda: "Registered late" in rig.server.log.read_text())
    late = rig.start_site("late", bundle, rig.data["plain"])
    wait_for(lambda: "SuperNode ID" in late.log.read_text())
    assert refused(unregistered) and rig.status()["late"] == "online"

    bundles.revoke(rig.deployment, "late")
    wait_for(lambda: late.starts > 1 or late.process.poll() is not None)  # It is cut off while connected.
    late.stop()
    assert refused(rig.start_site("again", copy, rig.data["plain"])) and "late" not in rig.status()
