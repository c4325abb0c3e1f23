"""Only forward, backward and step on one ready batch, in a one-thread process per core. No process ever waits."""

import multiprocessing
import os
from typing import Any

import numpy as np
import torch
from workload import BATCH, EPOCHS, arrays, mark_round, network, sgd, step


def work(done: Any, ends: np.ndarray) -> None:
    """`done` counts the images of all processes. A round ends when they reach its place in `ends`."""
    torch.set_num_threads(1)
    model = network()
    optimizer = sgd(model.parameters())
    x, y = torch.randn(BATCH, 32, 32, 3).permute(0, 3, 1, 2), torch.arange(BATCH) % 10
    while done.value < ends[-1]:
        step(model, optimizer, x, y)
        with done.get_lock():
            done.value += BATCH
            if ((done.value - BATCH < ends) & (ends <= done.value)).any():
                mark_round()


if __name__ == "__main__":
    sizes = np.bincount(arrays()["owners"])
    ends = np.cumsum([EPOCHS * sizes[clients].sum() for clients in arrays()["schedule"]])
    done = multiprocessing.Value("q", 0)
    processes = [multiprocessing.Process(target=work, args=(done, ends)) for _ in os.sched_getaffinity(0)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
