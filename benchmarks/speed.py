"""Training images a second, and start-up time, of fedshift, stock Flower, pfl and bare compute.

Usage: python benchmarks/speed.py [--data office-caltech10.tar.gz] [--repeats 2] [--rounds 13] [--json]
It needs `pip install --no-deps pfl prv-accountant`.
A repeat launches every contender. They then take short turns.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np
import tomli_w
from PIL import Image
from turns import Contender, ratio, time_a_round

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.machine import cores
from fedshift.common.method import Stage, Turn
from fedshift.common.text import aligned
from fedshift.datasets.reading.dataset import list_domains
from fedshift.launch.environment import FOR_WORKERS, HUGE_PAGES, PRIVACY_SWITCHES
from fedshift.server_app.aggregation.name_order import dispatch_order
from fedshift.server_app.scenarios.incremental import IncrementalSchedule
from fedshift.strategies import find_method
from tests.support.rig import free_port

APPS = Path(__file__).resolve().with_name("contenders")
BIN = Path(sys.executable).parent
CONTENDERS = ("fedshift", "fedshift-ray", "flower", "flower-tuned", "pfl", "pfl-tuned", "floor")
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

    site = SimulatedRuntime(resolve(Request([settings]), find_method))
    os.environ["SPEED_PRECISION"] = site.config.settings.precision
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
        "fedshift-ray": [BIN / "fedshift", "run", folder / "config.toml", "--out", home / "run", "--engine", "ray"],
        "flower": [BIN / "flwr", "run", folder / "app", "--stream", "--federation-config", "num-supernodes=10"],
        "flower-tuned": [sys.executable, APPS / "with_flower.py"],
        "floor": [sys.executable, APPS / "floor.py"],
    }[name]


def contender(name: str, folder: Path) -> Contender:
    home = Path(tempfile.mkdtemp(dir=folder))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then asks no cloud metadata server.
    tuned = name not in ("flower", "pfl")
    env = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "RAY_ADDRESS"))}
    env |= PRIVACY_SWITCHES | {"SPEED_TUNED": str(int(tuned)), "SPEED_FOLDER": str(folder)}
    if tuned and not name.startswith("fedshift"):  # It sets these itself.
        env |= FOR_WORKERS | HUGE_PAGES
    env |= {"HOME": str(home), "FLWR_HOME": str(home)}
    env["RAY_TMPDIR"] = str(home)  # Flower would otherwise join a cluster that was started on this machine.
    env |= {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()), "PATH": f"{BIN}{os.pathsep}{env['PATH']}"}
    return Contender(command(name, folder, home), env, home)


def measure(names: list[str], folder: Path, rounds: int, rng: random.Random) -> dict[str, list[float]]:
    """Each contender's seconds for each round. The first round's include the start-up."""
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(closing(contender(name, folder))) for name in names}
        seconds = {name: [contenders[name].start()] for name in rng.sample(names, len(names))}
        for _ in range(rounds - 1):
            for name, needed in time_a_round(contenders, rng).items():
                seconds[name].append(needed)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Office-Caltech10; without it, as many images of noise")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument("--only", default=",".join(CONTENDERS))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    names = arguments.only.split(",")
    speeds: dict[str, list[float]] = {name: [] for name in names}  # of every round but the first
    starts: dict[str, list[float]] = {name: [] for name in names}  # what the first takes beyond its share of that
    with tempfile.TemporaryDirectory(prefix="speed-") as scratch:
        os.environ["FEDSHIFT_CACHE"] = f"{scratch}/cache"
        images = prepare(Path(scratch), arguments.data, arguments.rounds)
        for repeat in range(arguments.repeats):
            for name, (first, *later) in measure(names, Path(scratch), len(images), random.Random(repeat)).items():
                speeds[name] += [count / seconds for count, seconds in zip(images[1:], later, strict=True)]
                starts[name].append(first - images[0] * sum(later) / sum(images[1:]))
                print(name, *(f"{seconds:.2f}" for seconds in (first, *later)), file=sys.stderr, flush=True)

    means = {n: {"images_per_second": geometric_mean(speeds[n]), "startup_seconds": fmean(starts[n])} for n in names}
    ours = names[0]
    lines = [[f"in {os.environ['SPEED_PRECISION']}", "images/s", f"{ours} ÷ it", "start-up s", f"{ours} ÷ it"]]
    for name in names:
        speed, start = means[name].values()
        lines.append(
            [name, f"{speed:.0f}", ratio(speeds[ours], speeds[name]), f"{start:.1f}", ratio(starts[ours], starts[name])]
        )
    print(*aligned(lines), sep="\n")
    if arguments.json:
        print(json.dumps(means))


if __name__ == "__main__":
    main()
