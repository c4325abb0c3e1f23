"""Only forward, backward and step on one ready batch, in a one-thread process per core. No process ever waits."""

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import torch
from workload import BATCH, EPOCHS, LR, MOMENTUM, arrays, network, step


def work(images: list[int]) -> list[float]:
    """The time at which each round's share of images was done."""
    torch.set_num_threads(1)
    model, ends, done = network(), [], 0
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
    x, y = torch.randn(BATCH, 32, 32, 3).permute(0, 3, 1, 2), torch.arange(BATCH) % 10
    for wanted in np.cumsum(images):
        while done + BATCH / 2 < wanted:
            step(model, optimizer, x, y)
            done += BATCH
        ends.append(time.time())
    return ends


if __name__ == "__main__":
    cores, sizes = len(os.sched_getaffinity(0)), np.bincount(arrays()["owners"])
    shares = [EPOCHS * sizes[clients].sum() / cores for clients in arrays()["schedule"]]
    with multiprocessing.Pool(cores) as pool:
        ends = np.mean(pool.map(work, [shares] * cores, chunksize=1), axis=0)
    Path(os.environ["SPEED_FOLDER"], "times").write_text("".join(f"{end}\n" for end in ends))
