"""The real command on each engine, and `flwr run`, as processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from fedshift.common.config.request import gather
from fedshift.launch.environment import PRIVACY_SWITCHES
from fedshift.launch.supervisor import Supervisor
from tests.support.helpers import (
    ROOT,
    Finished,
    command,
    copy_checkout,
    fedshift,
    same,
    set_flags,
    short_run,
    short_settings,
)
from tests.support.rig import free_port

pytestmark = pytest.mark.runs

MARK = "FEDSHIFT_TEST_MARK"
SETTINGS = {"augment": "crop-flip", "rounds": 8}


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


class User:
    """A home folder, and an environment with none of the privacy switches. It marks every process started in it."""

    def __init__(self, home):
        self.home, self.mark = home, uuid.uuid4().hex
        home.mkdir()
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR_", "RAY_", "HF_"))}
        # Ray writes a process's title over its environment unless told not to.
        self.env |= {"HOME": str(home), MARK: self.mark, "SPT_NOENV": "1"}

    def processes(self):
        found = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (environment := process.environ()).get(MARK) == self.mark:
                    found[process] = environment
        return found

    def start(self, out, *arguments):
        """Start a run, and return once it has finished two more rounds."""
        before = rounds_done(out)
        process = subprocess.Popen(
            command("run", "--out", out, *arguments), env=self.env, stderr=subprocess.PIPE, text=True
        )
        eventually(lambda: process.poll() is not None or rounds_done(out) >= before + 2)
        assert process.poll() is None, process.communicate()[1]
        return process


def rounds_done(out):
    return Finished(out).results["rounds"] if (out / "results.json").exists() else 0


@pytest.fixture
def ray_folder():
    """Ray joins whatever cluster was last noted in its folder, even a dead one. The path must be short, for sockets."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield {"RAY_TMPDIR": folder}


@pytest.fixture
def user(tmp_path):
    yield (user := User(tmp_path / "home"))
    for process in user.processes():
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture(scope="module")
def inline(digits, tmp_path_factory):
    return short_run("reffil", SETTINGS | {"data": str(digits)}, tmp_path_factory.mktemp("inline") / "run")


def workers_of(user):
    """The copies of the fork server, which all have its command line."""
    forks = [process for process in user.processes() if "forkserver" in " ".join(process.cmdline())]
    return [process for process in forks if process.parent() in forks]


def outlast_faults(user, process, worker, out, inline):
    """Kill a worker, press Ctrl-C, kill the command, and resume with one worker and then with as many as fit."""
    worker.kill()
    reached = rounds_done(out)
    eventually(lambda: rounds_done(out) >= reached + 2)  # The model at the end shows that no client was lost.
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, Finished(out).results["status"]) == (130, "stopped")
    assert not user.processes()

    process = user.start(out, "--resume", "--set", "workers=1")
    process.kill()
    eventually(lambda: not user.processes(), 30)
    process.communicate()
    assert Finished(out).results["status"] == "stopped"

    done = fedshift("run", "--resume", "--out", out, "--set", "workers=auto", env=user.env)
    assert done.returncode == 0, done.stderr
    assert "ETA" in done.stdout
    assert f"Avg {inline.results['avg']:.2f}" in done.stdout
    assert not user.processes()
    assert not list(user.home.iterdir())
    assert (out / "model.safetensors").read_bytes() == (inline.folder / "model.safetensors").read_bytes()


@pytest.mark.system
def test_the_default_engine_survives_a_dead_worker_ctrl_c_and_a_kill_and_matches_inline(user, digits, tmp_path):
    settings = SETTINGS | {"rounds": 25, "precision": "auto"}  # Its rounds are too quick for fewer.
    inline = short_run("reffil", settings | {"data": str(digits)}, tmp_path / "inline")
    out = tmp_path / "run"
    process = user.start(out, "--data", digits, *set_flags(short_settings("reffil", settings | {"workers": 3})))
    workers = workers_of(user)
    assert len(workers) == 3
    assert all(PRIVACY_SWITCHES.items() <= worker.environ().items() for worker in workers)
    outlast_faults(user, process, workers[0], out, inline)


@pytest.mark.system
def test_ctrl_z_pauses_a_run_past_its_timeout_and_killing_it_with_its_server_leaves_nothing(user, digits, tmp_path):
    out = tmp_path / "run"
    settings = short_settings("finetune", {"rounds": 5000, "workers": 2, "round-timeout": 12})
    process = user.start(out, "--data", digits, *set_flags(settings))
    (server,) = [each for each in user.processes() if "launch.simulation" in " ".join(each.cmdline())]

    def pause():
        process.send_signal(signal.SIGTSTP)
        paused = [psutil.Process(process.pid), server, *workers_of(user)]
        eventually(lambda: {each.status() for each in paused} == {psutil.STATUS_STOPPED}, 30)
        return rounds_done(out)

    reached = pause()
    time.sleep(13)
    assert rounds_done(out) == reached
    process.send_signal(signal.SIGCONT)
    eventually(lambda: rounds_done(out) >= reached + 3)
    assert Finished(out).results["dropped_replies"] == 0

    pause()
    server.kill()
    process.kill()
    eventually(lambda: not user.processes(), 30)
    process.communicate()
    assert Finished(out).results["status"] == "stopped"


@pytest.mark.system
def test_ray_is_private_survives_a_dead_worker_ctrl_c_and_a_kill_and_matches_inline(user, digits, inline, tmp_path):
    out = tmp_path / "run"
    user.env["RAY_ADDRESS"] = "127.0.0.1:1"  # The user's own cluster must be left alone.
    flags = set_flags(short_settings("reffil", SETTINGS | {"workers": 2}))
    process = user.start(out, "--data", digits, "--engine", "ray", *flags)
    started = {child: env for child, env in user.processes().items() if child.pid != process.pid}
    names = {child: " ".join(child.cmdline()) for child in started}
    actors = [child for child, name in names.items() if "ray::ClientAppActor" in name]
    assert len(actors) == 2
    for child, env in started.items():
        assert PRIVACY_SWITCHES.items() <= env.items()
        assert not env["FLWR_HOME"].startswith(str(user.home))
        if "dashboard.py" in names[child]:  # the process that would ask cloud metadata servers
            assert Path(env["HOME"], "ray_bootstrap_config.yaml").is_file()
        if child in actors:
            assert env["HOME"] == str(user.home)
    assert any("dashboard.py" in name for name in names.values())
    outlast_faults(user, process, actors[0], out, inline)


def servers():
    """Other tests may have left children that have ended."""
    living = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if "launch.simulation" in " ".join(child.cmdline())]


@pytest.mark.system
def test_runs_share_a_server_process_until_one_has_outside_code_and_still_match_inline(digits, inline, tmp_path):
    def server_after(name, method, **more):
        settings = short_settings(method, SETTINGS | {"data": str(digits), **more})
        supervisor.start(gather(None, settings, tmp_path / name, False), tmp_path / f"{name}.log")
        supervisor.wait()
        return servers()

    with closing(Supervisor()) as supervisor:
        (server,) = server_after("first", "fedlwf", seed=1, rounds=1)
        assert server_after("second", "reffil") == [server]
        assert server_after("outside", f"{ROOT}/examples/fedprox.py:FedProx", rounds=1) == []
    assert same(inline.weights, Finished(tmp_path / "second").weights)
    logs = [(tmp_path / f"{name}.log").read_text() for name in ("first", "second")]
    assert ["reffil" in log for log in logs] == [False, True]


def test_runs_share_workers_while_they_need_as_many_and_each_log_gets_its_own_output(digits, tmp_path):
    (tmp_path / "talking.py").write_text(
        "from fedshift.common.method import Client, IncrementalMethod\n"
        "class Talking(IncrementalMethod):\n"
        "    class client(Client):\n"
        "        def train(self): import os; print('worker', os.getpid()); return super().train()\n"
    )

    def workers_after(name, workers, method="finetune"):
        settings = short_settings("finetune", {"data": str(digits), "domains": "plain", "workers": workers})
        supervisor.start(gather(None, settings | {"method": method}, tmp_path / name, False), tmp_path / f"{name}.log")
        supervisor.wait()
        return {worker.pid for server in servers() for forker in server.children() for worker in forker.children()}

    with closing(Supervisor()) as supervisor:
        two = workers_after("first", 2)
        assert len(two) == 2
        assert workers_after("second", 2) == two
        (one,) = workers_after("third", 1)
        assert one not in two
        workers_after("fourth", 1, f"{tmp_path}/talking.py:Talking")
    assert f"worker {one}" in (tmp_path / "fourth.log").read_text()
    assert f"worker {one}" not in (tmp_path / "third.log").read_text()


def test_a_failing_method_gives_status_1_and_its_reason(user, digits, tmp_path):
    (tmp_path / "broken.py").write_text(
        "from fedshift.common.method import Client, IncrementalMethod\n"
        "class Broken(IncrementalMethod):\n"
        "    class client(Client):\n"
        "        def loss(self, batch): raise RuntimeError('my own bug')\n"
    )
    flags = set_flags(short_settings("finetune", {"method": "broken:Broken", "workers": 1}))
    done = fedshift("run", "--data", digits, "--out", "run", *flags, env=user.env, cwd=tmp_path)
    assert done.returncode == 1
    assert "my own bug" in done.stderr
    assert Finished(tmp_path / "run").results["status"] == "failed"
    assert not user.processes()


@pytest.mark.system
def test_flwr_run_matches_inline(ray_folder, user, digits, inline, tmp_path):
    """RefFiL, then an outside adaptation method with two threads, which travels in the app bundle."""
    env = user.env | PRIVACY_SWITCHES | ray_folder | {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port())}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    (user.home / "ray_bootstrap_config.yaml").write_text("{}")
    app = copy_checkout(tmp_path / "fedshift")

    def flwr_run(out, settings):
        rest = " ".join(f"{key}={value}" for key, value in settings.items() if key != "method")
        config = f'method="{settings["method"]}" data="{digits}" out="{out}" set="{rest}"'
        done = subprocess.run(
            ["flwr", "run", str(app), "--stream", "--run-config", config],
            env=env,
            cwd=user.home,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert "Completed." in done.stdout, done.stdout + done.stderr
        return Finished(out)

    assert same(inline.weights, flwr_run(tmp_path / "reffil", short_settings("reffil", SETTINGS)).weights)
    outside = "examples/min_entropy.py:MinEntropy"
    expected = short_run(f"{ROOT}/{outside}", {"data": str(digits), "threads": 2}, tmp_path / "inline")
    finished = flwr_run(tmp_path / "outside", short_settings("pl", {"method": outside, "threads": 2}))
    assert same(expected.weights, finished.weights)
    assert json.loads((finished.folder / "results.json").read_text())["method"] == "min-entropy"


@pytest.mark.system
def test_a_cluster_of_two_ray_nodes_matches_inline_and_is_left_running(ray_folder, user, digits, inline, tmp_path):
    port = free_port()
    (user.home / "ray_bootstrap_config.yaml").write_text("{}")
    script = (  # `ray start` adds no second node while Ray is kept on loopback.
        "import sys\nfrom ray.cluster_utils import Cluster\ncluster = Cluster()\n"
        f"cluster.add_node(num_cpus=1, gcs_server_port={port}, include_dashboard=False)\n"
        "cluster.add_node(num_cpus=1)\nprint('ready', flush=True)\nsys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    nodes = subprocess.Popen([sys.executable, "-c", script], env=user.env | PRIVACY_SWITCHES | ray_folder, **pipes)
    try:
        assert "ready\n" in nodes.stdout
        flags = set_flags(short_settings("reffil", SETTINGS | {"ray-address": f"127.0.0.1:{port}"}))
        process = user.start(tmp_path / "run", "--data", digits, *flags)
        actors = [child for child in user.processes() if "ray::ClientAppActor" in " ".join(child.cmdline())]
        raylets = {actor.parent() for actor in actors}
        errors = process.communicate(timeout=400)[1]
        assert process.returncode == 0, errors
        assert [raylet.name() for raylet in raylets] == ["raylet"] * 2
        assert all(r.is_running() for r in raylets)
        assert same(inline.weights, Finished(tmp_path / "run").weights)
        eventually(lambda: not any(actor.is_running() for actor in actors), 60)
    finally:
        nodes.kill()
        nodes.wait()
