"""How many workers a simulation gets, on this machine or on a Ray cluster of the user's."""

import math
from dataclasses import dataclass

from fedshift.common.config.settings import Settings
from fedshift.common.errors import RunError
from fedshift.common.machine import cores, memory

_WORKER_MEMORY = 2 * 2**30
_WORKER_GPU_MEMORY = 14 * 2**30  # for each 16 GB on a GPU's label: it reports up to a tenth less
_MOST_PER_GPU = 4


@dataclass(frozen=True)
class Pool:
    workers: int
    gpus: int
    cpus_each: float = 1  # as Ray counts them
    has_a_spare: bool = False  # Whether sharing.py may start one more.

    @property
    def gpus_each(self) -> float:
        """Rounded down, since Ray counts in ten-thousandths."""
        return math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4 if self.gpus else 0.0


def local_pool(settings: Settings, busy: int, gpu_memory: list[int]) -> Pool:
    """As many workers as the cores, the memory and the GPUs hold; never more than the `busy` clients.

    Small models leave a GPU idle between kernels, so several clients share a large one.
    """
    fitting = min(cores() // settings.threads, memory() // _WORKER_MEMORY)
    if gpu_memory:
        per_gpu = min(max(min(gpu_memory) // _WORKER_GPU_MEMORY, 1), _MOST_PER_GPU)
        fitting = min(max(fitting, len(gpu_memory)), per_gpu * len(gpu_memory))
    if settings.workers != "auto":
        return Pool(settings.workers, len(gpu_memory))
    has_a_spare = not gpu_memory and 1 < fitting < min(busy, memory() // _WORKER_MEMORY)
    return Pool(max(1, min(fitting, busy)), len(gpu_memory), has_a_spare=has_a_spare)


def cluster_pool(settings: Settings, busy: int, nodes: list[dict[str, float]]) -> Pool:
    """Flower fills every node with workers, so each claims as many CPUs as keep their number within the wanted."""
    gpus = 0 if settings.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    cpus = [int(node.get("CPU", 0)) for node in nodes if node.get("GPU") or not gpus]
    if max(cpus) < settings.threads:
        raise RunError(f"No node of the Ray cluster has the {settings.threads} CPUs that `threads` asks for.")
    wanted = min(busy, gpus or busy) if settings.workers == "auto" else settings.workers
    each = settings.threads
    while each < max(cpus) and sum(count // (each + 1) for count in cpus) >= wanted:
        each += 1
    workers = sum(count // each for count in cpus)
    return Pool(min(workers, max(wanted, gpus)) if gpus else workers, gpus, each)
