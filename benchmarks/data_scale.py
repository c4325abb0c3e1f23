"""Time and private memory of indexing and caching 10,000 and 100,000 images.

Usage: python benchmarks/data_scale.py [COUNT ...]
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

SIDE = 64


def write_images(root: Path, count: int, domains: int = 4) -> None:
    rng, files = np.random.default_rng(0), []
    for _ in range(97):
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((SIDE, SIDE)).save(
            content := io.BytesIO(), "JPEG"
        )
        files.append(content.getvalue())
    for number in range(count):
        path = root / f"domain-{number % domains}" / f"class-{number // 4 % 50}" / f"{number:07d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number % len(files)])


def measure(data: str) -> dict[str, float]:
    """In a process of its own. Private memory leaves out the mapped cache, which the kernel can drop."""
    from fedshift.common.config.request import Request
    from fedshift.common.config.resolve import resolve
    from fedshift.datasets.partition.simulated_data import SimulatedData
    from fedshift.strategies import find_method

    settings = resolve(Request([{"data": data, "image-size": SIDE}]), find_method).settings
    process, done = psutil.Process(), threading.Event()

    def private() -> float:
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(private())

    samples, seconds = [private()], []
    threading.Thread(target=watch, daemon=True).start()
    for _ in ("cold", "warm"):
        start = time.perf_counter()
        corpus = SimulatedData(settings).corpus
        seconds.append(time.perf_counter() - start)
        pixels = sum(domain.pixels.images.nbytes for domain in corpus.domains.values())
        for domain in corpus.domains.values():
            domain.pixels.images.max()  # Read every pixel, as an epoch would.
    done.set()
    return {
        "cold_s": seconds[0],
        "warm_s": seconds[1],
        "private_mb": max(samples) - samples[0],
        "pixels_mb": pixels / 1e6,
    }


def main() -> None:
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2])))
        return
    for count in map(int, sys.argv[1:] or ["10000", "100000"]):
        with tempfile.TemporaryDirectory() as scratch:
            write_images(data := Path(scratch, "data"), count)
            env = os.environ | {"FEDSHIFT_CACHE": f"{scratch}/cache"}
            figures = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", data], env=env))
        print(f"{count:>8} images", *(f"{key} {value:.2f}" for key, value in figures.items()), sep="   ", flush=True)


if __name__ == "__main__":
    main()
