"""One `paper` round of RefFiL and of FDAC on a GPU, beside a plain fp32 DataLoader loop. It downloads nothing.

The plain loop is this same method code on the same clients and steps, with fp32 and a DataLoader that augments each
image with torchvision. The images are generated, and the ViT-S/16 has random weights.
Usage: python benchmarks/gpu.py [--tiny]     --tiny shrinks everything, to try the script on a CPU.
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import Job, resolve
from fedshift.common.machine import cores
from fedshift.common.method import Batch, Images, Server
from fedshift.common.training.devices import describe_device, pick_device
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

TINY = "--tiny" in sys.argv
PER_DOMAIN = 40 if TINY else 1000


def write_images(root: Path, side: int) -> str:
    """Each class is a pattern under noise, so there is something to learn."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 255, (10, 4, 4, 3))
    for (shade, domain), number in itertools.product(enumerate("abcd"), range(PER_DOMAIN)):
        pixels = (patterns[number % 10] * (1 - shade / 10) + rng.normal(0, 60, (4, 4, 3))).clip(0, 255)
        (folder := root / domain / str(number % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).resize((side, side)).save(folder / f"{number}.bmp")
    return str(root)


def write_vit(folder: Path) -> str:
    folder.mkdir()
    arguments = {"embed_dim": 24, "num_heads": 2} if TINY else {}
    save_file(timm.create_model("deit_small_patch16_224", **arguments).state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "deit_small_patch16_224", "model_args": arguments}))
    return str(folder)


class PerImage(Dataset):
    def __init__(self, site: ClientRuntime, rows: dict[str, np.ndarray]) -> None:
        self.rows = [(site.corpus.domains[name], row) for name, part in rows.items() for row in part]
        size, stored, architecture = (
            site.config.settings.image_size,
            self.rows[0][0].pixels.images,
            site.backbone.architecture,
        )
        crop = T.RandomCrop(size, padding=size // 8 if stored.shape[1] == size else None)
        normalise = T.Normalize(architecture.mean, architecture.std)
        self.transform = T.Compose([T.ToPILImage(), crop, T.RandomHorizontalFlip(), T.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, int]:
        domain, row = self.rows[index]
        return self.transform(np.array(domain.pixels.images[row])), index, domain.labels[row]


def plain_images(
    site: ClientRuntime, rows: dict[str, np.ndarray], labelled: bool, ours: Any = ClientRuntime.images, **more: Any
) -> Images:
    def shuffled(batch_size: int, epochs: int, steps_per_epoch: int = 0) -> Iterator[Batch]:
        workers = 0 if TINY else min(cores(), 4)
        loader = DataLoader(
            PerImage(site, rows), batch_size, True, num_workers=workers, persistent_workers=bool(workers)
        )
        for epoch in range(epochs):
            for x, index, y in itertools.islice(loader, steps_per_epoch or None):
                if len(x) > 1:
                    yield Batch(x.to(site.device), index, y.to(site.device) if labelled else None, epoch)

    images = ours(site, rows, labelled, **more)
    images.shuffled = shuffled
    return images


class Clock(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def summarise(self, server: Server) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def round_ended(self, row: dict[str, Any]) -> None:
        self.ends.append(time.perf_counter())  # The weights have come back to the CPU, so the GPU is done.


def second_round(settings: dict[str, Any], out: Path) -> tuple[float, Any]:
    """The first round warms up, and the third also scores."""
    config, clock = resolve(Request([settings]), find_method), Clock()
    results = serve(InlineGrid(), Job(config, out, False), clock)
    return clock.ends[1] - clock.ends[0], results.get("last", results.get("target_accuracy"))


def main(scratch: Path) -> None:
    print(describe_device(pick_device("auto" if TINY else "cuda")), f"torch {torch.__version__}")
    incremental: dict[str, Any] = {
        "domains": "a",
        "clients": 10,
        "clients-per-round": 5,
        "data": write_images(scratch / "small", 32),
    }
    adaptation: dict[str, Any] = {
        "target": "d",
        "backbone": write_vit(scratch / "vit"),
        "data": write_images(scratch / "large", 256),
    }
    small = {"local-epochs": 1, "steps-per-epoch": 1, "batch-size": 2, "image-size": 32, "backbone-width": 8}
    for method, own in {"reffil": incremental, "fdac": adaptation}.items():
        settings = {"method": method, "preset": "paper", "rounds": 3, **own, **(small if TINY else {})}
        with patch.object(ClientRuntime, "images", plain_images):
            timed = {"plain fp32 loop": second_round(settings | {"precision": "fp32"}, scratch / f"{method}-plain")}
        timed["fedshift"] = second_round(settings, scratch / method)
        if not TINY:
            timed["fedshift, compile=true"] = second_round(settings | {"compile": True}, scratch / f"{method}-compiled")
        for name, (seconds, accuracy) in timed.items():
            ratio = timed["plain fp32 loop"][0] / seconds
            print(f"{method:<7}{name:<24}{seconds:7.2f} s  {ratio:5.2f}×  accuracy {accuracy:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fedshift-") as folder:
        main(Path(folder))
