"""The long-running processes of the server's machine and of a site's."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import tomli_w
from filelock import FileLock, Timeout

from fedshift.common.errors import RunError, UserError
from fedshift.common.files import files_key
from fedshift.deploy.bundles import SERVER_FILE, SITE_FILE, enrolled, read_bundle
from fedshift.deploy.gateway import nginx_config
from fedshift.launch.supervisor import ALLOCATOR, PRIVACY_SWITCHES

_PORTS_FILE = "ports.json"
_START_WAIT = 180


def run_server(bundle: Path, state: Path) -> NoReturn:
    """The SuperLink on loopback, and the gateway in front of it. If either ends, so does this."""
    from fedshift.deploy.control import reconcile

    settings, environment = read_bundle(bundle / SERVER_FILE), _prepare(state)
    port, control_port = settings["port"], settings["control-port"]
    if not (nginx := shutil.which("nginx", path=f"{environment['PATH']}{os.pathsep}/usr/sbin")):
        raise UserError("The server needs nginx, which keeps sites from submitting runs. Install it.")
    superlink = [
        *("flower-superlink", "--host", "127.0.0.1", "--port", str(control_port)),
        *("--database", str(state / "superlink.db"), "--enable-supernode-auth"),
        *("--ssl-ca-certfile", str(bundle / "ca.crt"), "--ssl-certfile", str(bundle / "server.crt")),
        *("--ssl-keyfile", str(bundle / "server.key"), "--disable-runtime-dependency-installation"),
    ]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(state / "server.lock", timeout=3))
        except Timeout:
            raise UserError(f"Another server is using {state}.") from None
        if busy := [number for number in (port, control_port) if _listens(number)]:
            raise UserError(f"Port {busy[0]} is in use. Free it, or change {bundle / SERVER_FILE}.")
        (scratch := state / "gateway").mkdir(exist_ok=True)
        (scratch / "nginx.conf").write_text(nginx_config(bundle, scratch, port, control_port))
        (state / _PORTS_FILE).write_text(json.dumps([port, control_port]))

        def start(command: list[str]) -> subprocess.Popen[bytes]:
            stack.callback(_stop, process := subprocess.Popen(command, env=environment))
            return process

        processes, deadline = {"SuperLink": start(superlink)}, time.monotonic() + _START_WAIT
        applied = None
        while not (ended := [name for name, process in processes.items() if process.poll() is not None]):
            try:
                if (keys := files_key(map(str, enrolled(bundle).values()))) != applied:
                    print(*(f"{line}\n" for line in reconcile(bundle)), sep="", end="", flush=True)
                    applied = keys
                if "gateway" not in processes:  # only now, so that a site revoked meanwhile never gets in
                    processes["gateway"] = start([*_nginx_command(nginx), "-p", str(scratch), "-c", "nginx.conf"])
                    print(f"Sites can connect to {settings['address']}.", flush=True)
            except (RunError, UserError, OSError):  # The SuperLink is still starting, or the bundle is being copied.
                if "gateway" not in processes and time.monotonic() > deadline:
                    raise
            time.sleep(0.5)
        raise RunError(f"The {ended[0]} ended with status {processes[ended[0]].returncode}.")


def run_site(bundle: Path, data: Path, state: Path) -> NoReturn:
    """Check this site's settings and images, then become its SuperNode."""
    from fedshift.client_app.node import Node
    from fedshift.common.config.validation import validate
    from fedshift.datasets.site_data import list_site

    settings = read_bundle(bundle / SITE_FILE)
    if not isinstance(server := settings.pop("server", None), str):
        raise UserError(f'{bundle / SITE_FILE} must give the server, as in server = "host:8443".')
    paths = {"data": str(data), "state": str(state), "backbones": str(bundle / "backbones")}
    node = validate(Node, settings | paths)
    if not os.access(bundle / "site.key", os.R_OK):
        raise UserError(f"Cannot read {bundle / 'site.key'}. In a container, set FEDSHIFT_USER to its owner.")
    os.environ.update(_prepare(state))
    held = {name: len(items) for name, items in list_site(node.site, data, node.domains).items()}
    print(f"{node.site} holds {', '.join(f'{name} ({count} images)' for name, count in held.items())}.", flush=True)

    config: dict[str, Any] = node.model_dump(mode="json", by_alias=True) | {"domains": ",".join(node.domains)}
    (state / "node-config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as probe:  # Several sites may share a machine.
        port = probe.getsockname()[1]
    (state / _PORTS_FILE).write_text(json.dumps([port]))
    command = [
        *("flower-supernode", "--superlink", server, "--root-certificates", str(bundle / "ca.crt")),
        *("--auth-supernode-private-key", str(bundle / "site.key"), "--node-config", str(state / "node-config.toml")),
        *("--host", "127.0.0.1", "--port", str(port), "--isolation", "process"),
    ]
    subprocess.Popen([sys.executable, "-P", "-m", "fedshift.deploy.executor", f"127.0.0.1:{port}", str(os.getpid())])
    os.execvp(command[0], command)


def is_healthy(state: Path) -> bool:
    """Whether everything that the service in `state` started is listening."""
    with suppress(OSError, ValueError):
        return all(map(_listens, json.loads((state / _PORTS_FILE).read_text())))
    return False


def _prepare(state: Path) -> dict[str, str]:
    """Create the state folder, and return an environment that keeps Flower inside it."""
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        (state / _PORTS_FILE).write_text("")
    except OSError as error:
        raise UserError(f"Cannot write to {state}: {error.strerror}.") from error
    defaults = ALLOCATOR | {"FEDSHIFT_CACHE": str(state / "cache")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return defaults | dict(os.environ) | PRIVACY_SWITCHES | {"FLWR_HOME": str(state / "flwr"), "PATH": path}


def _nginx_command(nginx: str) -> list[str]:
    """Before version 1.19.5 it has no -e, and only complains that it cannot open its usual log."""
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
