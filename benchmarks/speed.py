"""Training images a second, and start-up time, of fedshift, stock Flower, pfl and bare compute.

Usage: python benchmarks/speed.py [--data office-caltech10.tar.gz] [--repeats 3] [--json]
It needs `pip install pfl`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import tomli_w
from PIL import Image

from fedshift.client_app.site import SimulatedSite
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.machine import cores
from fedshift.common.method import Stage, Turn
from fedshift.datasets.sources import list_domains
from fedshift.launch.supervisor import ALLOCATOR, PRIVACY_SWITCHES
from fedshift.server_app.folding import dispatch_order
from fedshift.server_app.scenarios.incremental import IncrementalSchedule
from fedshift.strategies import find_method
from tests.support.rig import free_port

APPS = Path(__file__).resolve().with_name("contenders")
BIN = Path(sys.executable).parent
CONTENDERS = ("fedshift", "flower", "flower-tuned", "pfl", "pfl-tuned", "floor")
SETTINGS = {
    "method": f"{APPS / 'with_fedshift.py'}:Timed",
    **{
        "clients": 10,
        "clients-per-round": 5,
        "concentration": 2,
        "local-epochs": 2,
        "batch-size": 32,
        "image-size": 32,
    },
    **{"lr": 0.03, "momentum": 0.9, "weight-decay": 0, "clip-norm": 0, "augment": "crop-flip", "device": "cpu"},
}


def prepare(folder: Path, data: Path | None, rounds: int) -> list[int]:
    """Write fedshift's config, and its shards and sampled clients for the peers. Return each round's images."""
    rows = ["path,label,domain,split"]
    if data:
        items = [item for items in list_domains(data, ["amazon", "caltech"]).values() for item in items]
        rows += [f'"{item.path}",{item.label},all,train' for item in items]
    for number in range(0 if data else 2081, -1, -1):  # Noise trains as fast. The last is the one test image.
        pixels = np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{items[0].label if data else number % 10},all,{'train' if number else 'test'}")
    (folder / "images.csv").write_text("\n".join(rows))
    settings = SETTINGS | {"data": str(folder / "images.csv"), "rounds": rounds}
    (folder / "config.toml").write_text(tomli_w.dumps(settings))

    site = SimulatedSite(resolve(Request([settings]), find_method))
    names, domain = list(site.population), site.corpus.domains["all"]
    shards = [holdings.train[0]["all"] for holdings in site.population.values()]
    recipients = IncrementalSchedule(site.config.settings, site.roster).recipients
    sampled = [recipients(Stage("train", "sampled"), Turn(0, number + 1)) for number in range(rounds)]
    schedule = [[names.index(name) for name in dispatch_order(clients, len(names))] for clients in sampled]
    used, owners = np.concatenate(shards), np.repeat(range(len(shards)), list(map(len, shards)))
    np.savez(
        folder / "workload.npz",
        images=domain.pixels.images[used],
        labels=domain.labels[used],
        owners=owners,
        schedule=schedule,
    )

    shutil.copytree(APPS, folder / "app")
    components = {"serverapp": "with_flower:server_app", "clientapp": "with_flower:client_app"}
    project = {
        "project": {"name": "speed", "version": "1.0.0"},
        "tool": {"flwr": {"app": {"publisher": "bench", "components": components}}},
    }
    (folder / "app/pyproject.toml").write_text(tomli_w.dumps(project))
    return [2 * sum(len(shards[client]) for client in clients) for clients in schedule]


def command(name: str, folder: Path, home: Path) -> list[Any]:
    if name.startswith("pfl"):
        place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        return [BIN / "torchrun", "--nproc-per-node", str(cores()), *place, APPS / "with_pfl.py"]
    return {
        "fedshift": [BIN / "fedshift", "run", folder / "config.toml", "--out", home / "run"],
        "flower": [BIN / "flwr", "run", folder / "app", "--stream", "--federation-config", "num-supernodes=10"],
        "flower-tuned": [sys.executable, APPS / "with_flower.py"],
        "floor": [sys.executable, APPS / "floor.py"],
    }[name]


def measure(name: str, folder: Path, images: list[int]) -> dict[str, float]:
    """Steady state is every round but the first. Start-up is what the first takes beyond its share of that."""
    (home := folder / uuid.uuid4().hex).mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud metadata server.
    (folder / "times").unlink(missing_ok=True)
    tuned = name not in ("flower", "pfl")
    env = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "RAY_ADDRESS"))}
    env |= (
        PRIVACY_SWITCHES | (ALLOCATOR if tuned else {}) | {"SPEED_TUNED": str(int(tuned)), "SPEED_FOLDER": str(folder)}
    )
    env |= {"HOME": str(home), "FLWR_HOME": str(home), "SPEED_MARK": home.name, "SPT_NOENV": "1"}
    env["RAY_TMPDIR"] = str(folder)  # Flower would otherwise join a cluster that was started on this machine.
    env |= {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()), "PATH": f"{BIN}{os.pathsep}{env['PATH']}"}
    launched = time.time()
    try:
        done = subprocess.run(
            command(name, folder, home), env=env, cwd=home, capture_output=True, text=True, timeout=900
        )
    finally:
        for process in psutil.process_iter():  # `flwr run` leaves a daemon.
            with suppress(psutil.Error):
                if process.environ().get("SPEED_MARK") == home.name:
                    process.kill()
    ends = [float(line) for line in (folder / "times").read_text().split()] if (folder / "times").exists() else []
    if done.returncode or len(ends) != len(images) or "Traceback" in done.stdout + done.stderr:
        sys.exit(f"{name} failed:\n{done.stdout}{done.stderr}")
    speed = sum(images[1:]) / (ends[-1] - ends[0])
    return {"images_per_second": speed, "startup_seconds": ends[0] - launched - images[0] / speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Office-Caltech10; without it, as many images of noise")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", default=",".join(CONTENDERS))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in arguments.only.split(",")}
    with tempfile.TemporaryDirectory(prefix="speed-") as scratch:
        os.environ["FEDSHIFT_CACHE"] = f"{scratch}/cache"
        images = prepare(Path(scratch), arguments.data, arguments.rounds)
        for _ in range(arguments.repeats):
            for name, measured in runs.items():
                measured.append(measure(name, Path(scratch), images))
                print(name, *(f"{value:.1f}" for value in measured[-1].values()), file=sys.stderr, flush=True)
    medians = {name: {key: median(run[key] for run in each) for key in each[0]} for name, each in runs.items()}
    print(f"{'median of ' + str(arguments.repeats):<14}images/s  start-up s  fedshift ÷ it")
    for name, row in medians.items():
        ratio = medians.get("fedshift", row)["images_per_second"] / row["images_per_second"]
        print(f"{name:<14}{row['images_per_second']:8.0f}{row['startup_seconds']:12.1f}{ratio:15.2f}")
    if arguments.json:
        print(json.dumps(medians))


if __name__ == "__main__":
    main()
