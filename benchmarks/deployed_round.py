"""What a deployed round costs when nothing is trained: fedshift beside stock Flower's FedAvg, with a 20 MB model.

Both use the same SuperLink and gateway, over TLS on loopback. Each has two sites, started as its own docs say.
fedshift is also timed on larger sites, and with a frozen pretrained backbone. Its four cases take turns, so that a
machine which slows down slows them all. A run's first round is never counted.
Usage: python benchmarks/deployed_round.py
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from subprocess import DEVNULL
from typing import Any

from data_scale import write_images

from fedshift.common.privacy.keys import new_private_key, public_key_text, read_private_key
from fedshift.deploy.operator import bundles
from fedshift.deploy.operator.submissions import control
from fedshift.launch.environment import PRIVACY_SWITCHES
from tests.support.rig import Rig, free_port, wait_for

APPS = Path(__file__).with_name("overhead")
ROUNDS, REPEATS = 6, 3
SMALL, LARGE = 1_000, 100_000
BACKBONES: dict[str, dict[str, object]] = {
    "no frozen backbone": {},
    "DINOv2-small frozen": {"backbone": "dinov2-small", "trainable-blocks": 0},
}


def start_stock_node(rig: Rig, name: str) -> None:
    """Flower's own command, with a key that is newly enrolled."""
    (key := rig.folder / f"{name}.key").write_bytes(new_private_key())
    (public := key.with_suffix(".pub")).write_text(public_key_text(read_private_key(key).public_key()))
    bundle = bundles.add(rig.deployment, name, public)
    wait_for(lambda: f"Registered {name}" in rig.server.log.read_text())
    programs = Path(sys.executable).parent
    command: list[Any] = [programs / "flower-supernode", "--superlink", f"localhost:{rig.port}"]
    command += ["--root-certificates", bundle / "ca.crt", "--auth-supernode-private-key", key]
    env = os.environ | PRIVACY_SWITCHES | {"FLWR_HOME": str(bundle), "PATH": f"{programs}:{os.environ['PATH']}"}
    node = subprocess.Popen([*command, "--port", str(free_port())], env=env, stdout=DEVNULL, stderr=DEVNULL)
    rig.callback(node.wait)
    rig.callback(node.terminate)


def time_fedshift(rig: Rig, out: Path, chosen: dict[str, object], rounds: int = ROUNDS) -> list[float]:
    """The seconds of each round. One more is run, since the last also scores."""
    settings = chosen | {"rounds": rounds + 1, "image-size": 56, "test-fraction": 0.001}
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    rig.approve(method := f"{APPS / 'idle.py'}:Idle")
    run = rig.submit("--method", method, "--domains", "domain-0", "--out", out, *flags)
    printed = run.communicate()[0]
    assert run.returncode == 0, printed
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert all(len(row["stages"][0]["clients"]) == len(rig.sites) for row in rows)
    assert rows[0]["bytes_down"] > 2 * 19e6
    return durations([row["seconds"] for row in rows[:-1]])


def time_flower(rig: Rig, times: Path) -> list[float]:
    for name, site in rig.sites.items():
        site.stop()
        bundles.revoke(rig.deployment, name)
        start_stock_node(rig, f"stock-{name}")
    wait_for(lambda: list(rig.status().values()) == ["online"] * 2)
    with control(rig.deployment / "server") as client:
        files = {path.name: path.read_bytes() for path in APPS.glob("job_*.py")}
        log = "".join(client.log(client.start(files, {"rounds": str(ROUNDS), "times": str(times)})))
    assert log.count("2 results and 0 failures") == ROUNDS, log
    return durations(json.loads(times.read_text()))


def durations(ends: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(ends)]


def show(name: str, rounds: list[float]) -> float:
    print(f"{name:<45} median {median(rounds):.2f} s a round, from {min(rounds):.2f} to {max(rounds):.2f}", flush=True)
    return median(rounds)


def two_sites(folder: Path, count: int) -> Rig:
    write_images(folder / "data", count, domains=1)
    os.sync()  # Writing them back would slow the first rounds.
    return Rig(folder, dict.fromkeys("ab", folder / "data"))


def main(scratch: Path) -> None:
    rounds = defaultdict[str, list[float]](list)
    with two_sites(scratch / "small", SMALL) as small:
        with two_sites(scratch / "large", LARGE) as large:
            for repeat, (name, backbone) in product(range(REPEATS), BACKBONES.items()):
                for count, rig in {SMALL: small, LARGE: large}.items():
                    out = rig.folder / f"{name} {repeat}"
                    rounds[f"fedshift, {count:,} images, {name}"] += time_fedshift(rig, out, backbone)
        ours = [show(name, each) for name, each in rounds.items()]
        flower = show("stock Flower", time_flower(small, scratch / "times"))
    print(f"fedshift's slowest is {max(ours) / min(ours):.2f} of its fastest, and {max(ours) / flower:.2f} of Flower's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-", ignore_cleanup_errors=True) as folder:
        main(Path(folder))
