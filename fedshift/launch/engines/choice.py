"""Carrying out a job on the engine that its settings name."""

import logging
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedshift.common.config.resolve import Job
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.training.devices import pick_device, usable_gpus
from fedshift.datasets.partition.simulated_data import roster_of
from fedshift.launch.engines import cluster
from fedshift.launch.engines.forking import prepare_forks
from fedshift.launch.engines.processes import ProcessGrid
from fedshift.launch.environment import ALLOCATOR, FOR_A_CLUSTERS_WORKERS
from fedshift.launch.execute import run_inline
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve

# The last run's workers, if they can serve the next. They have prepared kernels for its sizes of batch.
_kept: dict[cluster.Pool, ProcessGrid] = {}


def simulate(job: Job, observer: Observer, scratch: Path, log: Path | None) -> dict[str, Any]:
    if job.config.settings.engine == "inline":
        return run_inline(job, observer)
    # Decoding has all the cores here, and the pool's size depends on the domains.
    roster = roster_of(job.config.settings, RunFolder(job.out).listing)
    job = replace(job, config=job.config.completed_by(roster))
    torch.set_num_threads(1)  # The cores belong to the workers.
    logging.getLogger("flwr").setLevel(logging.ERROR)
    if job.config.settings.engine == "ray":
        _dismiss_kept_workers()
        return _on_ray(job, observer, scratch)
    prepare_forks(scratch)
    return _in_processes(job, observer, log)


def _in_processes(job: Job, observer: Observer, log: Path | None) -> dict[str, Any]:
    pool = _local_pool(job)
    if pool not in _kept:
        _dismiss_kept_workers()
        pool = _local_pool(job)  # Their memory may make room for more.
        _kept[pool] = ProcessGrid(pool)
    observer.say(f"Flower in worker processes: {_describe(pool, job)}")
    grid = _kept[pool]
    grid.log = log
    can_serve_again = False
    try:
        results = serve(grid, job, observer)
        # Idle workers would hold a GPU's memory, and PyTorch compiles only so many variants in a process.
        can_serve_again = grid.is_idle() and not pool.gpus and not job.config.settings.compile
        return results
    finally:
        if not can_serve_again:
            _dismiss_kept_workers()


def _dismiss_kept_workers() -> None:
    while _kept:
        _kept.popitem()[1].close()


def _on_ray(job: Job, observer: Observer, scratch: Path) -> dict[str, Any]:
    from fedshift.launch.engines.ray_cluster import connect, start_private
    from fedshift.launch.engines.ray_grid import RayGrid

    settings = job.config.settings
    warnings.filterwarnings("ignore", category=FutureWarning, module="ray")
    if settings.ray_address:
        nodes = connect(settings.ray_address, FOR_A_CLUSTERS_WORKERS)
        pool = cluster.cluster_pool(settings, job.config.scenario.busy_clients(settings), nodes)
    else:
        pool = _local_pool(job)
        if pool.gpus:
            _hide_unusable_gpus()
        start_private(scratch, pool.workers, pool.gpus, ALLOCATOR)
    observer.say(f"Flower on Ray: {_describe(pool, job)}")
    return serve(RayGrid(pool), job, observer)


def _hide_unusable_gpus() -> None:
    """Ray hands its workers whichever GPUs this variable lists."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[gpu] if any(visible) else str(gpu) for gpu in usable_gpus())


def _local_pool(job: Job) -> cluster.Pool:
    settings = job.config.settings
    gpus = usable_gpus() if pick_device(settings.device).type == "cuda" else []
    memories = [torch.cuda.mem_get_info(gpu)[0] for gpu in gpus]  # what other programs have left free
    return cluster.local_pool(settings, job.config.scenario.busy_clients(settings), memories)


def _describe(pool: cluster.Pool, job: Job) -> str:
    return f"{pool.workers} worker(s) with {job.config.settings.threads} thread(s), {pool.gpus} GPU(s)."
