"""The example app under Flower's own programs."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fedshift.deploy.operator.certificates import issue_certificates
from fedshift.launch.environment import PRIVACY_SWITCHES
from tests.support.flower_apps import (
    EXAMPLE,
    TWINS,
    borrow_flowers_programs,
    call,
    flwr_run,
    install,
    run_config,
    twin_data,
)
from tests.support.helpers import Finished, copy_checkout, same, short_run, short_settings
from tests.support.rig import free_port, wait_for

pytestmark = pytest.mark.system

MARK = "FEDSHIFT_TEST_MARK"


def processes_with(env):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == env[MARK]:
                found.append(process)
    return found


def processes_called(part, env):
    found = []
    for process in processes_with(env):
        with suppress(psutil.Error):
            if part in " ".join(process.cmdline()):
                found.append(process)
    return found


@pytest.fixture
def env(tmp_path):
    """It marks every process that is started in it, and those are ended afterwards."""
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as short:  # for sockets
        env = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR_", "RAY_"))}
        env |= PRIVACY_SWITCHES | {"HOME": str(home), MARK: uuid.uuid4().hex, "SPT_NOENV": "1", "RAY_TMPDIR": short}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        yield env
        for process in processes_with(env):
            with suppress(psutil.Error):
                process.kill()


def test_the_example_app_runs_from_a_wheel_and_outlasts_a_dead_cluster_and_a_dead_worker(env, digits, tmp_path):
    source = copy_checkout(tmp_path / "source")
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    python, _ = install(next((source / "dist").glob("*.whl")), tmp_path / "env")
    shutil.rmtree(source)
    borrow_flowers_programs(python)
    app = shutil.copytree(EXAMPLE, tmp_path / "flower-app")
    env.pop("PYTHONPATH", None)
    env["PATH"] = f"{python.parent}{os.pathsep}{env['PATH']}"
    env["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(free_port())
    Path(env["RAY_TMPDIR"], "ray").mkdir()
    Path(env["RAY_TMPDIR"], "ray/ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
    settings = short_settings(f"{app}/smooth_reffil/method.py:SmoothRefFiL", {"data": str(digits), "rounds": 4})
    config = run_config(settings, out := tmp_path / "run")
    del config["method"]  # The app names it.

    with ThreadPoolExecutor() as pool:
        printed = pool.submit(flwr_run, app, config, env=env, cwd=tmp_path)
        wait_for(lambda: printed.done() or (out / "results.json").exists())
        assert not printed.done(), printed.result()
        (dashboard,) = processes_called("dashboard/dashboard.py", env)
        home = Path(dashboard.environ()["HOME"])
        assert home != Path(env["HOME"])
        assert (home / "ray_bootstrap_config.yaml").exists()
        worker = processes_called("ray::ClientAppActor", env)[0]
        assert worker.environ()["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] == "0"
        worker.kill()
        assert Finished(out).results["status"] == "running"

    assert "Completed." in printed.result(), printed.result()
    assert "Outgoing message size" in printed.result()
    assert Finished(out).results["method"] == "smooth-reffil"
    assert same(short_run(settings["method"], settings, tmp_path / "inline").weights, Finished(out).weights)


@pytest.mark.parametrize("method", TWINS)
def test_stock_supernodes_with_tls_give_the_simulations_weights(env, digits, tmp_path, method):
    issue_certificates(tmp_path, tmp_path, "localhost")
    port = free_port()
    (flower_home := Path(env["HOME"], ".flwr")).mkdir()
    connection = f'[superlink.team]\naddress = "127.0.0.1:{port}"\nroot-certificates = "{tmp_path}/ca.crt"\n'
    (flower_home / "config.toml").write_text(f'[superlink]\ndefault = "team"\n{connection}')

    def start(name, *words):
        own = env | {"FLWR_HOME": str(tmp_path / f"flwr-{name}")}
        with (log := tmp_path / f"{name}.log").open("w") as file:
            subprocess.Popen(words, env=own, cwd=tmp_path, stdout=file, stderr=subprocess.STDOUT)
        return log

    tls = ["--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.crt", "--ssl-keyfile", "server.key"]
    start("superlink", "flower-superlink", "--port", str(port), *tls)
    link = ["flower-supernode", "--superlink", f"127.0.0.1:{port}", "--root-certificates", "ca.crt"]
    logs = [
        start(name, *link, "--port", str(free_port()), "--node-config", f'data="{data}" site="{name}" threads=1')
        for name, data in twin_data(digits, tmp_path / "data").items()
    ]
    shared, simulated = TWINS[method]
    expected = short_run(method, shared | simulated | {"data": str(tmp_path / "data")}, tmp_path / "inline")
    wait_for(lambda: all("SuperNode ID" in log.read_text() for log in logs), 120)

    config = run_config(short_settings(method, shared), tmp_path / "run") | {"smoothing": ""}
    printed = flwr_run(EXAMPLE, config, "team", env=env, cwd=tmp_path)
    assert "Completed." in printed, printed
    assert "The sites: client-0000, client-0001." in printed
    assert same(expected.weights, Finished(tmp_path / "run").weights)
