"""A deployment in real containers: each bundle is a compose project, and all share one network with no way out.

The container tests and benchmarks/container_faults.py share it. FEDSHIFT_IMAGE names the image.
"""

import json
import os
import secrets
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from tests.support.rig import wait_for

IMAGE = os.environ.get("FEDSHIFT_IMAGE", "fedshift:local")
# Not the image's own user, and not root: a site's administrator is neither.
USER = f"{os.getuid() or 1234}:{os.getgid() or 1234}"


def call(*words: object, **more: Any) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=1800, **more)
    if done.returncode:
        raise RuntimeError(f"{words} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def fedshift_in_image(folder: Path, *words: object, image: str = IMAGE) -> str:
    """Run a command with no network, on a folder that it sees under the same path."""
    call("chown", "-R", USER, folder)
    where = ["--volume", f"{folder}:{folder}", "--workdir", folder, "--user", USER]
    return call("docker", "run", "--rm", "--network", "none", *where, image, "fedshift", *words)


class Project:
    """The `docker compose` commands of one folder."""

    def __init__(self, name: str, folder: Path, files: Sequence[Path], env: Mapping[str, str]) -> None:
        self.folder = folder
        chosen = {"COMPOSE_PROJECT_NAME": name, "COMPOSE_FILE": os.pathsep.join(map(str, files))}
        self.env = {**os.environ, "FEDSHIFT_IMAGE": IMAGE, "FEDSHIFT_USER": USER, **chosen, **env}

    def compose(self, *words: object) -> str:
        return call("docker", "compose", *words, cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL)

    def start(self, *words: object) -> subprocess.Popen[str]:
        command = ["docker", "compose", *map(str, words)]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **streams)

    def container(self, *service: str) -> str:
        return self.compose("ps", "--all", "--quiet", *service).strip()

    def remove(self) -> None:
        self.compose("down", "--volumes", "--timeout", "1")


class Federation(ExitStack):
    """`folder` is from `fedshift deploy init --host server`, and `data` is what each site mounts."""

    def __init__(self, folder: Path, data: Mapping[str, Path], image: str = IMAGE) -> None:
        super().__init__()
        self.folder, self.network, self._image = folder, f"fedshift-test-{secrets.token_hex(4)}", image
        self._wiring = folder / "network.json"
        self._wiring.write_text(json.dumps({"networks": {"default": {"name": self.network, "external": True}}}))
        self.server = self._project(folder / "server", {})
        self.sites = {name: self.site(name, path) for name, path in data.items()}

    def __enter__(self) -> Self:
        network = call("docker", "network", "create", "--internal", self.network).strip()
        self.callback(call, "docker", "network", "rm", network)
        for project in self.projects:
            self.callback(project.remove)
        return self

    @property
    def projects(self) -> list[Project]:
        return [self.server, *self.sites.values()]

    def site(self, name: str, data: Path) -> Project:
        return self._project(self.folder / "sites" / name, {"FEDSHIFT_DATA": str(data)})

    def up(self) -> None:
        call("chown", "-R", USER, self.folder)
        for project in self.projects:
            project.compose("up", "--detach")
        self.await_online()

    def add_policy(self, lines: str, sites: Sequence[str]) -> None:
        """To these sites' site.toml, followed by a restart."""
        for project in (self.sites[name] for name in sites):
            with (project.folder / "site.toml").open("a") as file:
                file.write(lines)
            project.compose("restart")
        self.await_online()

    def await_online(self) -> None:
        wait_for(lambda: self.status().items() >= dict.fromkeys(self.sites, "online").items())

    def operate(self, *words: object) -> subprocess.Popen[str]:
        return self.server.start("exec", "server", "fedshift", "deploy", *words)

    def run(self, *words: object) -> str:
        return self.server.compose("exec", "server", "fedshift", "deploy", "run", *words)

    def status(self) -> dict[str, str]:
        """Empty while the server does not answer."""
        process = self.operate("status")
        lines = process.communicate()[0].splitlines()
        return {} if process.returncode else dict(line.split("\t") for line in lines)

    def rounds(self, run: str) -> int:
        """How many rounds of the run in that folder have ended."""
        return self.server.start("exec", "server", "cat", f"{run}/metrics.jsonl").communicate()[0].count('"round"')

    def fetch(self, run: str, destination: Path) -> Path:
        self.server.compose("cp", f"server:/state/{run}", destination)
        return destination

    def disconnect(self, project: Project) -> None:
        call("docker", "network", "disconnect", self.network, project.container())

    def reconnect(self, project: Project) -> None:
        alias = ["--alias", "server"] if project is self.server else []
        call("docker", "network", "connect", *alias, self.network, project.container())

    def _project(self, bundle: Path, env: Mapping[str, str]) -> Project:
        files = [bundle / "compose.yaml", self._wiring]
        return Project(f"{self.network}-{bundle.name}", bundle, files, {**env, "FEDSHIFT_IMAGE": self._image})
