"""What a deployed round costs when nothing is trained: fedshift beside stock Flower's FedAvg, with a 20 MB model.

Both use the same SuperLink and gateway, over TLS on loopback. Each has two sites, started as its own docs say. The
first round of each is not counted.
Usage: python benchmarks/deployed_round.py
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from subprocess import DEVNULL
from typing import Any

from rig import Rig, copy_domains, free_port, wait_for

from fedshift.datasets.demo import demo_folder
from fedshift.deploy import bundles
from fedshift.deploy.control import control
from fedshift.deploy.submit import follow, start
from fedshift.launch.supervisor import PRIVACY_SWITCHES

APPS = Path(__file__).with_name("overhead")
ROUNDS = 6


def start_stock_node(rig: Rig, name: str) -> None:
    """Flower's own command, with a key that is newly enrolled."""
    bundle = bundles.add(rig.deployment, name)
    wait_for(lambda: f"Registered {name}" in rig.server.log.read_text())
    programs = Path(sys.executable).parent
    command: list[Any] = [programs / "flower-supernode", "--superlink", f"localhost:{rig.port}"]
    command += ["--root-certificates", bundle / "ca.crt", "--auth-supernode-private-key", bundle / "site.key"]
    env = os.environ | PRIVACY_SWITCHES | {"FLWR_HOME": str(bundle), "PATH": f"{programs}:{os.environ['PATH']}"}
    node = subprocess.Popen([*command, "--port", str(free_port())], env=env, stdout=DEVNULL, stderr=DEVNULL)
    rig.callback(node.wait)
    rig.callback(node.terminate)


def main(scratch: Path) -> None:
    with Rig(scratch, copy_domains(demo_folder(), scratch / "data", {"a": ["plain"], "b": ["plain"]})) as rig:
        wait_for(lambda: set(rig.status().values()) == {"online"})
        # One more round, since the last also scores.
        settings = ["--set", f"rounds={ROUNDS + 1}", "--set", "backbone-width=64", "--out", scratch / "ours"]
        run = rig.submit("--method", f"{APPS / 'idle.py'}:Idle", *settings)
        printed = run.communicate()[0]
        assert run.returncode == 0, printed
        rows = [json.loads(line) for line in (scratch / "ours/metrics.jsonl").read_text().splitlines()]
        ends = {"fedshift": [row["seconds"] for row in rows[:-1]]}
        print(f"fedshift's model: {rows[0]['bytes_down'] / 2e6:.1f} MB")

        for name, site in rig.sites.items():
            site.stop()
            bundles.revoke(rig.deployment, name)
            start_stock_node(rig, f"stock-{name}")
        wait_for(lambda: list(rig.status().values()) == ["online"] * 2)
        with control(rig.deployment / "server") as client, contextlib.redirect_stdout(io.StringIO()) as log:
            files = {path.name: path.read_bytes() for path in APPS.glob("job_*.py")}
            follow(client, start(client, files, {"rounds": str(ROUNDS), "times": str(scratch / "times")}))
        assert log.getvalue().count("2 results and 0 failures") == ROUNDS, log.getvalue()
        ends["flower"] = json.loads((scratch / "times").read_text())

    seconds = {name: [later - earlier for earlier, later in pairwise(times)] for name, times in ends.items()}
    for name, rounds in seconds.items():
        print(f"{name:<9} median {median(rounds):.1f} s a round   ({', '.join(f'{each:.1f}' for each in rounds)})")
    print(f"ratio {median(seconds['fedshift']) / median(seconds['flower']):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as folder:
        main(Path(folder))
