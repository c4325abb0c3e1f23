"""A deployment without Docker: processes on this machine, made of the commands that the compose files contain.

The tests and the deployment benchmarks share it. It needs Compose 2, to read those files, and nginx.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from fedshift.deploy.operator import bundles
from tests.support.programs import compose_command

FEDSHIFT = [sys.executable, "-m", "fedshift"]
HOST = "server.invalid"  # Only a proxy knows this name. The certificate also names localhost.


def compose_services(*files: Path, env: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The services as docker-compose understands them. It fails if the files are not valid."""
    command = [
        *compose_command(),
        *(word for file in files for word in ("-f", str(file))),
        "config",
        "--format",
        "json",
    ]
    return json.loads(subprocess.check_output(command, env={**os.environ, **(env or {})}))["services"]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition: Callable[[], Any], seconds: float = 300) -> Any:
    """A look may start a process, so it rests twice as long as each took. What it waits for needs the cores."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        if began > deadline:
            raise TimeoutError(f"waited {seconds} s in vain")
        time.sleep(min(max(0.2, 2 * (time.monotonic() - began)), 3))


class Service:
    """A compose service as a process: its volumes are folders, and its restart policy is a thread."""

    def __init__(self, described: dict[str, Any], volumes: Path, env: Mapping[str, str] | None) -> None:
        self.mounts = {
            mount["target"]: Path(mount["source"]) if mount["type"] == "bind" else volumes / mount["source"]
            for mount in described["volumes"]
        }
        self.described, self.log = described, volumes.with_suffix(".log")
        self.env = dict(env or {})
        self.mounts["/state"].mkdir(parents=True, exist_ok=True)
        self.stopped, self.starts, self._lock = False, 0, threading.Lock()

    def command(self, words: Sequence[str]) -> list[str]:
        assert words[0] == "fedshift"
        return [*FEDSHIFT, *(str(self.mounts.get(word, word)) for word in words[1:])]

    def exec(self, *words: object, **more: Any) -> subprocess.Popen[str]:
        """As `docker compose exec` would."""
        given = {
            key: str(self.mounts.get(value, value)) for key, value in self.described.get("environment", {}).items()
        }
        env = {key: value for key, value in os.environ.items() if key != "FEDSHIFT_CACHE"} | given | self.env
        return subprocess.Popen(
            self.command(list(map(str, words))), env=env, cwd=self.mounts["/state"], text=True, **more
        )

    def is_healthy(self) -> bool:
        return self.exec(*self.described["healthcheck"]["test"][1:]).wait() == 0

    def start(self) -> Self:
        with self._lock:
            if not self.stopped:  # A stopped service's folder may be gone.
                with self.log.open("a") as log:
                    self.process = self.exec(*self.described["command"], stdout=log, stderr=log)
                self.starts += 1
                threading.Thread(target=self._watch, args=[self.process], daemon=True).start()
        return self

    def _watch(self, process: subprocess.Popen[str]) -> None:
        tree: set[psutil.Process] = set()
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = {p for p in tree if p.is_running()} | set(psutil.Process(process.pid).children(recursive=True))
            time.sleep(1)
        _kill(list(tree))  # A container's processes end with its first.
        if self.described.get("restart") == "unless-stopped":
            time.sleep(min(2 * self.starts, 10))
            self.start()

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.process.poll() is None:
                top = psutil.Process(self.process.pid)
                return [top, *top.children(recursive=True)]
        return []

    def kill(self) -> None:
        """A crash, after which the restart policy applies."""
        _kill(self.processes())

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            self.kill()
        self.process.wait()


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Rig(ExitStack):
    """A server, and a site for each folder in `data`. All their processes get the variables in `env`."""

    def __init__(self, folder: Path, data: Mapping[str, Path], env: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.folder, self.data, self.env = folder, data, env
        self.deployment, self.port = folder / "deployment", free_port()
        self.sites: dict[str, Service] = {}

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self) -> None:
        bundles.create(self.deployment, HOST, self.port, list(self.data))
        for file in self.deployment.rglob("*.toml"):
            file.write_text(file.read_text().replace(HOST, "localhost"))
        settings = self.deployment / "server" / bundles.SERVER_FILE
        settings.write_text(settings.read_text().replace(f"= {bundles.CONTROL_PORT}\n", f"= {free_port()}\n"))
        self.server = Service(
            compose_services(settings.with_name("compose.yaml"))["server"], self.folder / "server", env=self.env
        )
        self.callback(self.server.start().stop)
        wait_for(lambda: self.server.starts > 1 or "Sites can connect" in self.server.log.read_text())
        if self.server.starts > 1:
            raise RuntimeError(f"The server did not start:\n{self.server.log.read_text()}")
        for name, data in self.data.items():
            self.start_site(name, self.deployment / "sites" / name, data)

    def start_site(self, name: str, bundle: Path, data: Path, env: Mapping[str, str] | None = None) -> Service:
        settings = bundle / bundles.SITE_FILE
        settings.write_text(settings.read_text().replace("# threads = 4", "threads = 1"))
        described = compose_services(bundle / "compose.yaml", env={"FEDSHIFT_DATA": str(data)})["site"]
        self.sites[name] = Service(described, self.folder / name, env or self.env)
        self.callback(self.sites[name].start().stop)
        return self.sites[name]

    def submit(self, *arguments: object) -> subprocess.Popen[str]:
        return self.server.exec(
            "fedshift", "deploy", "run", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def operate(self, *words: object) -> str:
        return self.server.exec("fedshift", "deploy", *words, stdout=subprocess.PIPE).communicate()[0]

    def approve(self, code: str) -> None:
        for site in self.sites.values():
            assert site.exec("fedshift", "deploy", "approve", "/bundle", code, stdout=subprocess.DEVNULL).wait() == 0

    def status(self) -> dict[str, str]:
        """By the first field of each line that `deploy status` prints."""
        return dict(line.split("\t") for line in self.operate("status").splitlines())


def copy_domains(source: Path, folder: Path, sites: Mapping[str, Sequence[str]]) -> dict[str, Path]:
    """Give each site a folder with only its own domains."""
    for site, domains in sites.items():
        for domain in domains:
            shutil.copytree(source / domain, folder / site / domain)
    return {site: folder / site for site in sites}
