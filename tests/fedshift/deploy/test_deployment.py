"""A deployment as real processes over TLS on loopback, started with the commands in the compose files."""

import csv
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil
import pytest
from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.flower.fleet import Fleet
from fedshift.common.privacy.keys import new_private_key, public_key_text, read_private_key
from fedshift.common.protocol import site_messages
from fedshift.common.version import VERSION
from fedshift.deploy.operator import bundles
from fedshift.deploy.operator.submissions import control
from fedshift.deploy.site import status_client
from fedshift.deploy.site.site_bundle import SiteBundle
from fedshift.launch.environment import PRIVACY_SWITCHES
from fedshift.model.predict import Predictor
from tests.support.helpers import ROOT, Finished, command, fedshift, same, set_flags, short_run, short_settings
from tests.support.programs import need_compose, need_nginx
from tests.support.proxy import Proxy
from tests.support.rig import HOST, Rig, compose_services, copy_domains, free_port, wait_for

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("deployment")]
DOMAINS = ("plain", "slanted", "tinted")


@pytest.fixture(scope="module", autouse=True)
def programs():
    need_compose()
    need_nginx()


@pytest.fixture(scope="module")
def rig(digits, tmp_path_factory):
    """Every process is told of a proxy, which would reach nothing."""
    folder, proxy = tmp_path_factory.mktemp("rig"), f"http://127.0.0.1:{free_port()}"
    env = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
    with Rig(folder, copy_domains(digits, folder / "data", {name: [name] for name in DOMAINS}), env=env) as rig:
        yield rig


def test_the_demo_compose_file_is_valid_and_its_setup_fills_its_volumes(tmp_path):
    services = compose_services(ROOT / "docker-compose.yml", ROOT / "docker-compose.gpu.yml")
    setup = services.pop("setup")
    assert fedshift(*[tmp_path if word == "/demo" else word for word in setup["command"][1:]]).returncode == 0
    filled = {mount["source"]: tmp_path / mount["target"].removeprefix("/demo/") for mount in setup["volumes"]}
    assert fedshift("deploy", "demo", tmp_path, "--host", "server").returncode == 0  # as at a second start
    assert "--method" in services.pop("first-run")["command"]
    assert "ports" not in services["server"]
    for name, service in services.items():
        mounts = {mount["target"]: mount for mount in service["volumes"]}
        assert all(mount["source"].startswith(name) for mount in mounts.values())
        assert [target for target, mount in mounts.items() if not mount.get("read_only")] == ["/state"]
        assert service["restart"] == "unless-stopped"
        assert service["healthcheck"]["test"]
        keys = [path.name for path in filled[mounts["/bundle"]["source"]].rglob("*.key")]
        assert keys == ["server.key" if name == "server" else "invitation.key"]
        if name != "server":
            assert any(filled[mounts["/data"]["source"]].glob("*/*/*.png"))
            assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    bundle = filled["site-a-bundle"]
    assert "deploy" in compose_services(bundle / "compose.yaml", bundle / "compose.gpu.yaml")["site"]


def approve_everywhere(rig, file):
    for name in DOMAINS:
        assert (
            CliRunner().invoke(app, ["deploy", "approve", str(rig.deployment / "sites" / name), str(file)]).exit_code
            == 0
        )


def test_a_deployed_run_matches_the_simulation_and_the_target_keeps_its_model(rig, digits, tmp_path):
    """The method is a file that only the server has, and that the sites have to approve."""
    method = shutil.copy(ROOT / "examples/min_entropy.py", tmp_path) + ":MinEntropy"
    settings = short_settings("pl", {"method": method, "rounds": 1})
    refused = rig.submit("--out", "runs/first", *set_flags(settings))
    assert "has not approved 'min_entropy.py'" in refused.communicate(timeout=300)[0]
    assert refused.returncode == 2
    approve_everywhere(rig, tmp_path / "min_entropy.py")
    submitted = rig.submit("--out", "runs/first", *set_flags(settings))
    printed = submitted.communicate(timeout=600)[0]
    assert submitted.returncode == 0, printed
    deployed = Finished(rig.server.mounts["/state"] / "runs/first")
    simulated = short_run(method, settings | {"data": str(digits)}, tmp_path / "simulated")
    assert same(simulated.weights, deployed.weights)
    assert "round 1/1" in printed
    assert deployed.results["target_accuracy"] == simulated.results["target_accuracy"]

    state = rig.sites["tinted"].mounts["/state"]
    (kept,) = state.glob("runs/first-*")
    rows = list(csv.DictReader((kept / "predictions.csv").open()))
    assert [row["label"] for row in rows] == [p.label for p in Predictor(kept).predict([Path(r["path"]) for r in rows])]
    assert len(rows) == 24
    assert not list(rig.server.mounts["/state"].rglob("*.png"))
    sent = [json.loads(line) for line in (state / "sent.jsonl").read_text().splitlines()]
    choosing = ["choice", "evaluate"] if simulated.results["choice"]["delivered"] == "start" else ["choice"]
    stages = ["query", "query", "query", "adapt", "evaluate", *choosing, "score", "evidence", "query.deliver"]
    assert [entry["stage"] for entry in sent] == stages
    assert "The site plain has the key" in rig.sites["tinted"].log.read_text()
    assert not list(rig.deployment.glob("sites/**/site.key"))
    assert all(service.is_healthy() for service in (rig.server, *rig.sites.values()))


def test_a_site_can_neither_submit_a_run_nor_register_a_node(rig, tmp_path):
    bundle = rig.deployment / "sites" / "plain"
    listening = [c.laddr for p in rig.server.processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {address.port for address in listening if address.ip != "127.0.0.1"} == {rig.port}

    (tmp_path / "config.toml").write_text(
        f'[superlink.ours]\naddress = "localhost:{rig.port}"\nroot-certificates = "{bundle / "ca.crt"}"\n'
    )
    (tmp_path / "new").write_bytes(new_private_key())
    (tmp_path / "new.pub").write_text(public_key_text(read_private_key(tmp_path / "new").public_key()))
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
        assert done.returncode != 0, done.stdout + done.stderr
        assert "403" in done.stdout + done.stderr, done.stdout + done.stderr

    with httpx.Client(verify=ssl.create_default_context(cafile=bundle / "ca.crt"), trust_env=False) as site:
        for route in ("control/start-run", "fleet/register-node", "runtime/get-nodes"):
            assert site.post(f"https://localhost:{rig.port}/v1/{route}").status_code == 403
        assert site.post(f"https://localhost:{rig.port}/v1/fleet/pull-messages").status_code != 403
    assert set(rig.status()) >= set(DOMAINS)
    assert len(rig.status()) <= 4


def test_another_user_of_the_servers_machine_is_no_operator(rig):
    """Such a user can reach the loopback and may have the authority's certificate, but cannot read the server's key."""
    server = rig.deployment / "server"
    port = bundles.read_bundle(server / "server.toml")["control-port"]
    trusted = ssl.create_default_context(cafile=server / "ca.crt")
    with httpx.Client(verify=trusted, trust_env=False, headers={"Content-Type": "application/protobuf"}) as user:
        for route in ("control/start-run", "control/list-runs", "control/register-node", "runtime/acquire-task"):
            assert user.post(f"https://127.0.0.1:{port}/v1/{route}").status_code in (401, 403), route


def test_a_site_does_not_obey_another_site(rig, tmp_path):
    """The sender is a site that this test has enrolled."""
    sender = SiteBundle.read(bundles.add(rig.deployment, "sender"), rig.data["plain"], tmp_path)
    sender.node.keyring.make_key()
    status_client.StatusClient(sender).require_welcome()
    fleet = Fleet(sender.server, sender.authority, sender.node.keyring.key(), on_trouble=pytest.fail)
    assert fleet.join()
    settings = short_settings("finetune", {"rounds": 10**5})
    submitted = rig.submit("--out", tmp_path / "run", "--sites", "plain", *set_flags(settings))
    assert any("round 1/" in line for line in submitted.stdout)
    with control(rig.deployment / "server") as client:
        run = next(run.id for run in client.runs() if not run.is_finished)
        plain = next(node.id for node in client.nodes() if node.name == "plain")
    head = Metadata(run, "", 1, plain, "", "", time.time(), 600, "query")
    fleet.send(Message(RecordDict({"config": ConfigRecord({"client": "plain"})}), metadata=head))
    wait_for(lambda: "does not bear the server's signature" in rig.sites["plain"].log.read_text(), 30)
    bundles.revoke(rig.deployment, "sender")

    assert str(tmp_path / "run") in rig.operate("stop")
    assert "To go on: fedshift deploy run --resume" in submitted.communicate(timeout=60)[0]
    assert (submitted.returncode, Finished(tmp_path / "run").results["status"]) == (130, "stopped")
    assert rig.operate("runs").splitlines()[-1].split("\t")[1:] == ["stopped", "finetune", str(tmp_path / "run")]


def site_command(rig, bundle, state, *words, **more):
    return fedshift("deploy", *words, bundle, "--data", rig.data["plain"], "--state", state, **more)


def test_added_sites_get_in_and_unregistered_and_revoked_ones_are_told_why_not(rig, tmp_path):
    stranger = Path(shutil.copytree(rig.deployment / "sites" / "plain", tmp_path / "stranger"))
    refused = site_command(rig, stranger, tmp_path / "stranger's state", "site")
    assert refused.returncode == 1
    assert "invitation was used" in refused.stderr

    bundle = bundles.add(rig.deployment, "late")
    words = command("deploy", "site", bundle, "--data", rig.data["plain"], "--state", tmp_path / "state")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as late:
        wait_for(lambda: rig.status().get("late") == "online" or late.poll())
        bundles.revoke(rig.deployment, "late")  # It is cut off while connected.
        assert "the key was revoked" in late.communicate(timeout=100)[1]
        assert late.returncode == 1
    assert "late" not in rig.status()
    wait_for(lambda: "The site late was revoked" in rig.sites["slanted"].log.read_text(), 30)


def test_a_site_whose_clock_is_ahead_says_so(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time\nnow = time.time\ntime.time = lambda: now() + 30\n")
    env, bundle = os.environ | {"PYTHONPATH": str(tmp_path)}, rig.deployment / "sites/plain"
    refused = site_command(rig, bundle, tmp_path / "state", "site", env=env)
    assert refused.returncode == 1, refused.stderr
    assert re.search(r"clock is (29|30) s ahead", refused.stderr), refused.stderr


def verdicts(rig, bundle, data, state):
    done = CliRunner().invoke(app, ["deploy", "check", str(bundle), "--data", str(data), "--state", str(state)])
    rows = [line.split(maxsplit=2) for line in done.output.splitlines() if re.match(r"(ok|warning|problem|unk)", line)]
    problems = {topic: text for verdict, topic, text in rows if verdict == "problem"}
    assert done.exit_code == (2 if problems else 0), done.output
    assert {row[1] for row in rows} >= {"data", "disk", "device", "clock", "certificate", "server"}
    return problems


def test_the_check_passes_a_good_site_and_names_each_fault(rig, own_digits, tmp_path, monkeypatch):
    bundle = Path(shutil.copytree(rig.deployment / "sites/plain", tmp_path / "bundle"))
    settings = (bundle / "site.toml").read_text()
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The command sets the proxy's variables.

    def problems(old="", new="", state=tmp_path / "state"):
        (bundle / "site.toml").write_text(settings.replace(old, new))
        return verdicts(rig, bundle, own_digits, state)

    assert problems() == {}
    assert not (tmp_path / "state").exists()
    assert problems(state=rig.sites["plain"].mounts["/state"]) == {}
    assert "Cannot reach" in problems(f":{rig.port}", f":{free_port()}")["server"]
    assert "does not know" in problems('"plain"', '"slanted"')["key"]
    assert "--host" in problems("localhost:", "127.0.0.2:")["certificate"]
    assert "Cannot write" in problems(state=bundle / "ca.crt")["disk"]
    with monkeypatch.context() as patch:
        patch.setattr(status_client.time, "time", lambda now=time.time: now() - 400)
        patch.setattr(site_messages, "PROTOCOL", 99)
        found = problems()
    assert "behind" in found["clock"]
    assert "protocol 99" in found["version"]
    (own_digits / "plain/0/empty.png").touch()
    bundles.create(tmp_path / "other", "localhost", rig.port, ["plain"])
    shutil.copy(tmp_path / "other/server/ca.crt", bundle)
    found = problems()
    assert "cannot be read" in found["data"]
    assert "another federation" in found["certificate"]


PAUSING = """
import os, time
from pathlib import Path
from fedshift.common.method import Client, IncrementalMethod
from fedshift.server_app.reporting import submitted
from fedshift.server_app.sites import monitor

monitor._STILL_AFTER = submitted._SAY_EVERY = 1  # The server loads this file too.

class PausingClient(Client):
    def train(self):
        with Path({folder!r}, "processes").open("a") as file:
            print(os.getpid(), file=file)
        update = super().train()
        while self.turn.round == 2 and Path({folder!r}, "pause").exists():
            time.sleep(0.1)
        return update

class Pausing(IncrementalMethod):
    client = PausingClient
"""


def test_the_operator_sees_a_hung_site_and_a_run_outlives_its_worker_and_its_restart(rig, tmp_path):
    (tmp_path / "pausing.py").write_text(PAUSING.format(folder=str(tmp_path)))
    (tmp_path / "pause").touch()
    (tmp_path / "processes").touch()
    approve_everywhere(rig, tmp_path / "pausing.py")
    settings = short_settings("finetune", {"method": f"{tmp_path}/pausing.py:Pausing", "rounds": 3})
    submitted = rig.submit("--out", tmp_path / "run", "--sites", "plain", *set_flags(settings))

    def workers():
        return (tmp_path / "processes").read_text().split()

    wait_for(lambda: len(workers()) == 2)  # On a busy machine, the site's start makes no progress either.
    status = wait_for(lambda: "no progress for" in (status := rig.status()).get("  plain", "") and status)
    assert status[f"run {tmp_path / 'run'}"].startswith("round 2/3, stage 'train' for")
    assert status["  plain"].startswith("is training, 19 images so far")
    assert status["plain"] == "online"
    psutil.Process(int(workers()[-1])).kill()
    wait_for(lambda: len(workers()) == 3)
    rig.sites["plain"].kill()
    (tmp_path / "pause").unlink()

    printed = submitted.communicate(timeout=300)[0]
    assert submitted.returncode == 0, printed
    for words in ("plain is training, 19 images", "worker died", "was restarted"):
        assert words in printed, printed
    first, second, after_the_kill, after_the_restart, last = workers()
    assert first == second != after_the_kill != after_the_restart == last
    wait_for(lambda: not psutil.pid_exists(int(last)), 60)
    assert Finished(tmp_path / "run").results["site_versions"] == {"plain": VERSION}


def test_a_site_behind_a_proxy_takes_part_and_a_stalled_upload_does_not_hold_up_the_round(rig, tmp_path):
    bundle = bundles.add(rig.deployment, "proxied")
    settings = bundle / "site.toml"
    settings.write_text(
        settings.read_text().replace("localhost:", f"{HOST}:").replace("strict = true", "strict = false")
    )
    with Proxy(("127.0.0.1", rig.port)) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        site = rig.start_site("proxied", bundle, rig.data["plain"], {"https_proxy": proxy.url, "http_proxy": proxy.url})
        wait_for(lambda: rig.status().get("proxied") == "online")
        proxy.stall_after = 10**6
        wanted = {"backbone-width": 32, "rounds": 1, "round-timeout": 15}
        submitted = rig.submit(
            "--out", tmp_path / "run", "--sites", "plain,proxied", *set_flags(short_settings("finetune", wanted))
        )
        assert any("goes on without proxied" in line for line in submitted.stdout)
        proxy.recover()  # Otherwise every later message would wait out its time-out too.
        printed = submitted.communicate(timeout=300)[0]
        site.stop()
        proxy.shutdown()
    bundles.revoke(rig.deployment, "proxied")
    assert submitted.returncode == 0, printed
    assert "runs whatever code the operator sends" in site.log.read_text()
    assert proxy.stalled.is_set()
    assert set(proxy.requests) == {f"CONNECT {HOST}:{rig.port}"}
    (stage,) = Finished(tmp_path / "run").metrics[0]["stages"]
    assert (stage["clients"], stage["dropped"]) == (["plain"], {"proxied": "no progress within round-timeout=15 s"})
