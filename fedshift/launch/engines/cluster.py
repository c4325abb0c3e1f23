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
    return Pool(max(1, min(fitting, busy)), len(gpu_memory))


def cluster_pool(settings: Settings, busy: int, nodes: list[dict[str, float]]) -> Pool:
    """No more workers than the nodes have room for, since one that Ray cannot place would never answer."""
    gpus = 0 if settings.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    cpus = [int(node.get("CPU", 0)) for node in nodes if node.get("GPU") or not gpus]
    if max(cpus) < settings.threads:
        raise RunError(f"No node of the Ray cluster has the {settings.threads} CPUs that `threads` asks for.")
    wanted = min(busy, gpus or busy) if settings.workers == "auto" else settings.workers
    room = sum(count // settings.threads for count in cpus)
    return Pool(min(wanted, room), gpus, settings.threads)
