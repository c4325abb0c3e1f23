"""The server's service: the SuperLink on loopback, the desk, and the gateway in front of both."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from fedshift.common.errors import RunError, UserError
from fedshift.common.files import files_key
from fedshift.common.sites import NOTES_VARIABLE
from fedshift.deploy.bundles import SERVER_FILE, enrolled, read_bundle
from fedshift.deploy.control import end_orphaned_runs, reconcile
from fedshift.deploy.desk import open_desk
from fedshift.deploy.environment import note_health, service_state
from fedshift.deploy.gateway import nginx_config

_START_WAIT = 180


def run_server(bundle: Path, state: Path) -> NoReturn:
    """If the SuperLink or the gateway ends, so does this."""
    settings = read_bundle(bundle / SERVER_FILE)
    port = settings["port"]
    control_port = settings["control-port"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        stack.enter_context(service_state(bundle, state))
        nginx = _nginx_command()
        if busy := [number for number in (port, control_port) if _listens(number)]:
            raise UserError(f"Port {busy[0]} is in use. Free it, or change {bundle / SERVER_FILE}.")
        os.environ[NOTES_VARIABLE] = str(state / "notes")
        desk_port = stack.enter_context(open_desk(bundle, state / "notes"))
        scratch = state / "gateway"
        scratch.mkdir(exist_ok=True)
        (scratch / "nginx.conf").write_text(nginx_config(bundle, scratch, port, control_port, desk_port))

        def start(command: list[str]) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(command)
            stack.callback(_stop, process)
            return process

        processes = {"SuperLink": start(_superlink_command(bundle, state, control_port))}
        applied = _await_superlink(bundle, processes["SuperLink"])
        # Only now, so that a site which was revoked meanwhile never gets in.
        processes["gateway"] = start([*nginx, "-p", str(scratch), "-c", "nginx.conf"])
        print(f"Sites can connect to {settings['address']}.", flush=True)
        while not (ended := [name for name, process in processes.items() if process.poll() is not None]):
            with suppress(RunError, UserError, OSError):  # The bundle is being copied.
                if _listens(port) and _listens(control_port):
                    note_health(state)
                applied = _follow_keys(bundle, applied)
            time.sleep(0.5)
        raise RunError(f"The {ended[0]} ended with status {processes[ended[0]].returncode}.")


def _await_superlink(bundle: Path, superlink: subprocess.Popen[bytes]) -> str:
    started = datetime.now(UTC)
    deadline = time.monotonic() + _START_WAIT
    while superlink.poll() is None:
        try:
            end_orphaned_runs(bundle, started)
            return _follow_keys(bundle, "")
        except (RunError, UserError, OSError):  # It is still starting, or the bundle is being copied.
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)
    raise RunError(f"The SuperLink ended with status {superlink.returncode}.")


def _follow_keys(bundle: Path, applied: str) -> str:
    """Tell the SuperLink of the bundle's keys, unless they are those `applied`. Returns what is applied now."""
    keys = files_key(map(str, enrolled(bundle).values()))
    if keys != applied:
        for line in reconcile(bundle):
            print(line, flush=True)
    return keys


def _superlink_command(bundle: Path, state: Path, port: int) -> list[str]:
    return [
        *("flower-superlink", "--host", "127.0.0.1", "--port", str(port)),
        *("--database", str(state / "superlink.db"), "--enable-supernode-auth"),
        *("--ssl-ca-certfile", str(bundle / "ca.crt"), "--ssl-certfile", str(bundle / "server.crt")),
        *("--ssl-keyfile", str(bundle / "server.key"), "--disable-runtime-dependency-installation"),
    ]


def _nginx_command() -> list[str]:
    """Before version 1.19.5 it has no -e, and only complains that it cannot open its usual log."""
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")):
        raise UserError("The server needs nginx, which keeps sites from submitting runs. Install it.")
    usage = subprocess.run([nginx, "-h"], capture_output=True, text=True).stderr
    return [nginx, "-e", "stderr"] if "-e filename" in usage else [nginx]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(8)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
