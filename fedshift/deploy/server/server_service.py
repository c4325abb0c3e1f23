"""The server's service: the SuperLink on loopback, the status server, and the gateway in front of both."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from fedshift.common.errors import RunError, UserError
from fedshift.common.flower.control import TOKEN_VARIABLE
from fedshift.common.protocol.site_messages import HEARTBEATS_VARIABLE, SIGNING_KEY_VARIABLE
from fedshift.common.storage.files import files_key, write_atomically
from fedshift.deploy.environment import note_health, service_state
from fedshift.deploy.operator.bundles import SERVER_FILE, read_bundle
from fedshift.deploy.operator.submissions import end_orphaned_runs, operator_token, reconcile
from fedshift.deploy.server.gateway import nginx_config
from fedshift.deploy.server.registry import Registry
from fedshift.deploy.server.status_server import open_status_server

_START_WAIT = 180
_SUPEREXEC_SECRET = "superexec.key"


def run_server(bundle: Path, state: Path) -> NoReturn:
    """If one of its programs ends, so does this."""
    settings = read_bundle(bundle / SERVER_FILE)
    port = settings["port"]
    control_port = settings["control-port"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        stack.enter_context(service_state(bundle, state))
        nginx = _nginx_command()
        if busy := [number for number in (port, control_port) if _listens(number)]:
            raise UserError(f"Port {busy[0]} is in use. Free it, or change {bundle / SERVER_FILE}.")
        os.environ.update(
            {HEARTBEATS_VARIABLE: str(state / "heartbeats"), SIGNING_KEY_VARIABLE: str(bundle / "server.key")}
        )
        nodes = _Nodes(Registry(bundle, state))
        status_port = stack.enter_context(
            open_status_server(nodes.registry, state / "heartbeats", nodes.follow_the_keys)
        )
        scratch = state / "gateway"
        scratch.mkdir(exist_ok=True)
        (scratch / "nginx.conf").write_text(nginx_config(bundle, scratch, port, control_port, status_port))

        def start(command: list[str], **variables: str) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(command, env=os.environ | variables)
            stack.callback(_stop, process)
            return process

        write_atomically(state / _SUPEREXEC_SECRET, secrets.token_hex(32).encode())
        superlink = start(_superlink_command(bundle, state, control_port), **{TOKEN_VARIABLE: operator_token(bundle)})
        _await_superlink(nodes, superlink)
        processes = {"SuperLink": superlink, "SuperExec": start(_superexec_command(bundle, state, control_port))}
        # Only now, so that a site which was revoked meanwhile never gets in.
        processes["gateway"] = start([*nginx, "-p", str(scratch), "-c", "nginx.conf"])
        print(f"Sites can connect to {settings['address']}.", flush=True)
        while not (ended := [name for name, process in processes.items() if process.poll() is not None]):
            with suppress(RunError, UserError, OSError):  # The bundle is being copied.
                if _listens(port) and _listens(control_port):
                    note_health(state)
                nodes.follow_the_keys()
            time.sleep(0.5)
        raise RunError(f"The {ended[0]} ended with status {processes[ended[0]].returncode}.")


class _Nodes:
    """The SuperLink's nodes, which follow the registry."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._applied = ""
        self._lock = threading.Lock()

    def follow_the_keys(self) -> None:
        with self._lock:
            keys = files_key(map(str, self.registry.key_files().values()))
            if keys != self._applied:
                for line in reconcile(self.registry):
                    print(line, flush=True)
            self._applied = keys


def _await_superlink(nodes: _Nodes, superlink: subprocess.Popen[bytes]) -> None:
    started = datetime.now(UTC)
    deadline = time.monotonic() + _START_WAIT
    while superlink.poll() is None:
        try:
            end_orphaned_runs(nodes.registry.bundle, started)
            nodes.follow_the_keys()
            return
        except (RunError, UserError, OSError):  # It is still starting, or the bundle is being copied.
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)
    raise RunError(f"The SuperLink ended with status {superlink.returncode}.")


def _superlink_command(bundle: Path, state: Path, port: int) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "fedshift.common.flower.superlink", "--host", "127.0.0.1", "--port", str(port)),
        *("--database", str(state / "superlink.db"), "--enable-supernode-auth"),
        *("--ssl-ca-certfile", str(bundle / "ca.crt"), "--ssl-certfile", str(bundle / "server.crt")),
        *("--ssl-keyfile", str(bundle / "server.key"), "--disable-runtime-dependency-installation"),
        *("--isolation", "process", "--superexec-auth-secret-file", str(state / _SUPEREXEC_SECRET)),
    ]


def _superexec_command(bundle: Path, state: Path, port: int) -> list[str]:
    """It starts each run's process. One that the SuperLink starts has no secret, so any local user could pose as it."""
    return [
        *("flower-superexec", "--runtime-api-address", f"127.0.0.1:{port}", "--parent-pid", str(os.getpid())),
        *(
            "--root-certificates",
            str(bundle / "ca.crt"),
            "--superexec-auth-secret-file",
            str(state / _SUPEREXEC_SECRET),
        ),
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
