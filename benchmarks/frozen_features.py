"""DINOv2-small's features at 224 px on one core: a plain transformers loop beside each `cache-precision`.

Usage: python benchmarks/frozen_features.py       Use an idle machine.
"""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor
from transformers import AutoModel

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.training.devices import has_fast_bfloat16
from fedshift.strategies import find_method

IMAGES, REPEATS = 32, 5
PLAIN = "transformers, fp32"


def contenders() -> dict[str, Callable[[Tensor], object]]:
    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    settings = {"method": "fedridge", "backbone": "dinov2-small", "image-size": 224}
    backbone = SimulatedRuntime(resolve(Request([settings]), find_method)).backbone
    cpu = torch.device("cpu")
    precisions = ("fp32", "bf16") if has_fast_bfloat16(cpu) else ("fp32",)  # Emulated bfloat16 takes very long.
    ours = {precision: FastFrozen(backbone, cpu, precision) for precision in precisions}
    return {PLAIN: lambda pixels: network(pixel_values=pixels.permute(0, 3, 1, 2) / 255), **ours}


@torch.inference_mode()
def speed(compute: Callable[[Tensor], object], pixels: Tensor) -> float:
    start = time.perf_counter()
    compute(pixels)
    return len(pixels) / (time.perf_counter() - start)


def main() -> None:
    found = contenders()
    torch.set_num_threads(1)
    pixels = torch.randint(256, (IMAGES, 224, 224, 3), dtype=torch.uint8)
    _warm_up, *repeats = [{name: speed(each, pixels) for name, each in found.items()} for _ in range(1 + REPEATS)]
    for name in found:
        ratios = sorted(repeat[name] / repeat[PLAIN] for repeat in repeats)
        rate = median(repeat[name] for repeat in repeats)
        print(f"{name}: {rate:.1f} images a second, {median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
