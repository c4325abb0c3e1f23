"""Flower apps, run in this process and by Flower's own programs."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid

from fedshift.flower import client_app, server_app
from fedshift.launch.engines.inline import InlineGrid
from tests.support.helpers import ROOT, Finished

EXAMPLE = ROOT / "examples/flower-app"
# With these, a deployment's two sites are a simulation's two clients.
TWINS = {
    "reffil": ({"clients": 1, "clients-per-round": 1, "rounds": 1}, {"transition": 0}),
    "fdac": ({"target": "client-0001", "rounds": 1}, {}),
}


def twin_data(digits, folder):
    """Two domains with the names of simulated clients, from which the random draws derive."""
    names = {"client-0000": "plain", "client-0001": "tinted"}
    return {name: shutil.copytree(digits / domain, folder / name) for name, domain in names.items()}


def run_config(settings, out):
    rest = " ".join(f"{key}={value}" for key, value in settings.items() if key != "method")
    return {"method": settings["method"], "out": str(out), "set": rest}


def flwr_run(app, config, *more, **options):
    """What it prints."""
    text = " ".join(f'{key}="{value}"' for key, value in config.items())
    words = ["flwr", "run", str(app), *more, "--stream", "--run-config", text]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, **options)
    return done.stdout


class AppGrid(InlineGrid):
    """Nodes that run a ClientApp of the user's. Like stock SuperNodes, they are registered under no name."""

    def __init__(self, configs, mods=(), see=lambda message, reply: None):
        super().__init__(dict(enumerate(configs, 2)))
        self.app, self.see = client_app(mods), see

    def get_nodes(self):
        return Grid.get_nodes(self)

    def pull_messages(self, message_ids):
        for message in [self._waiting.pop(key) for key in message_ids if key in self._waiting]:
            self.see(message, reply := self.app(message, self._context(message)))
            yield reply


def run_app(grid, settings, out, **more):
    server_app()(grid, Context(1, 1, {}, RecordDict(), run_config(settings, out) | more))
    return Finished(out)


def call(*arguments, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(package, folder):
    """Into a new environment that borrows the dependencies. It does not read the .pth file of an editable fedshift."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    call(python, "-m", "pip", "install", *offline, package, cwd=folder)
    return python, packages


def borrow_flowers_programs(python):
    """Each names its interpreter in its first line."""
    for program in Path(sys.executable).parent.glob("fl[wo]*"):
        body = program.read_text().partition("\n")[2]
        python.with_name(program.name).write_text(f"#!{python}\n{body}")
        python.with_name(program.name).chmod(0o755)
