"""The process that the supervisor starts: Flower's simulation, on Ray."""

import logging
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from fedshift.common.config.request import Request
from fedshift.launch.exits import exit_status
from fedshift.launch.supervisor import ALLOCATOR, OWNED_FILE, REQUEST_FILE

if TYPE_CHECKING:
    from fedshift.common.config.resolve import Job
    from fedshift.server_app.observer import Observer


def _simulate(job: "Job", observer: "Observer", scratch: Path) -> dict[str, Any]:
    import torch

    from fedshift.client_app.app import load_app
    from fedshift.common.flower.ray_cluster import start_private
    from fedshift.common.flower.ray_grid import RayGrid
    from fedshift.common.training.devices import pick_device
    from fedshift.launch import cluster
    from fedshift.server_app.run import serve

    settings = job.config.settings
    busy = job.config.scenario.busy_clients(settings)
    torch.set_num_threads(1)  # The cores belong to the workers.
    logging.getLogger("flwr").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="ray")
    if settings.ray_address:
        pool = cluster.join(settings, busy)
    else:
        cards = range(torch.cuda.device_count() if pick_device(settings.device).type == "cuda" else 0)
        pool = cluster.local_pool(settings, busy, [torch.cuda.get_device_properties(n).total_memory for n in cards])
        start_private(scratch, pool.workers, pool.gpus, ALLOCATOR)
    observer.say(f"Flower on Ray: {pool.workers} worker(s) with {settings.threads} thread(s), {pool.gpus} GPU(s).")
    return serve(RayGrid(load_app, pool.cpus_each, pool.gpus_each), job, observer)


def _end_with_supervisor(scratch: Path) -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    # Replacing this process ends the server at once. If it outlived its workers, it would save a round without them.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "fedshift.launch.supervisor", str(scratch)])


def main(scratch: Path) -> NoReturn:
    threading.Thread(target=_end_with_supervisor, args=[scratch], daemon=True).start()
    status = 1
    try:
        from fedshift.launch.execute import execute

        request = Request.from_json((scratch / REQUEST_FILE).read_text())
        status = exit_status(
            lambda: execute(
                request,
                lambda job, observer: _simulate(job, observer, scratch),
                on_start=lambda folder: (scratch / OWNED_FILE).write_bytes(bytes(folder)),
            )
        )
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # The supervisor ends Ray.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
