"""How the cost of a round depends on the method, the number of clients and the age of the run.

Usage: python benchmarks/rounds.py
"""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from tests.support.rig import FEDSHIFT

PER_CLIENT = 20


def write_images(folder: Path, clients: int) -> Path:
    """Ten times the clients have ten times the images, so that a round is the same work."""
    (folder := folder / f"data-{clients}").mkdir()
    rng, rows = np.random.default_rng(0), ["path,label,domain,split"]
    for number in range(clients * PER_CLIENT + 2):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"{number}.bmp")
        rows.append(f"{number}.bmp,{number % 2},all,{'test' if number < 2 else 'train'}")
    (folder / "images.csv").write_text("\n".join(rows))
    return folder / "images.csv"


def run(out: Path, data: Path, settings: dict[str, object], watch: tuple[int, ...] = ()) -> tuple[float, list[float]]:
    """The median seconds of a round, and the proportional memory of all processes in MB after the `watch` rounds."""
    flags = [word for key, value in ({"concentration": 1e6} | settings).items() for word in ("--set", f"{key}={value}")]
    process = psutil.Popen([*FEDSHIFT, "run", "--data", data, "--out", out, *flags], stdout=subprocess.DEVNULL)
    memory = []
    for rounds in watch:
        while process.poll() is None and len(_rows(out)) < rounds:
            time.sleep(0.1)
        memory.append(sum(child.memory_full_info().pss for child in process.children(recursive=True)) / 1e6)
    assert process.wait() == 0
    return median(later - earlier for earlier, later in pairwise(row["seconds"] for row in _rows(out)[:-1])), memory


def _rows(out: Path) -> list[dict[str, float]]:
    with suppress(FileNotFoundError, ValueError):
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return []


def main(scratch: Path) -> None:
    data = {clients: write_images(scratch, clients) for clients in (100, 1000)}
    cost = {
        method: run(
            scratch / method, data[100], {"method": method, "clients": 10, "clients-per-round": 4, "rounds": 7}
        )[0]
        for method in ("finetune", "reffil")
    }
    print(
        f"finetune {cost['finetune']:.2f} s, reffil {cost['reffil']:.2f} s: {cost['reffil'] / cost['finetune']:.2f}×",
        flush=True,
    )
    short = {"method": "finetune", "clients-per-round": 10, "local-epochs": 1}
    few, _ = run(scratch / "few", data[100], short | {"clients": 100, "rounds": 30})
    many, memory = run(scratch / "many", data[1000], short | {"clients": 1000, "rounds": 115}, watch=(10, 60, 110))
    print(f"100 clients {few:.3f} s, 1,000 clients {many:.3f} s: {many / few:.2f}×")
    print("memory after rounds 10, 60 and 110:", *(f"{each:.0f} MB" for each in memory))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as folder:
        main(Path(folder))
