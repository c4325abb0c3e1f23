"""The process that the supervisor starts: Flower's simulation, on a Ray instance of its own."""

import logging
import math
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from fedshift.common.config.presets import cores
from fedshift.common.config.request import Request
from fedshift.common.config.settings import Settings
from fedshift.launch.exits import exit_status
from fedshift.launch.supervisor import OWNED_FILE, REQUEST_FILE

if TYPE_CHECKING:
    from fedshift.common.config.resolve import Job
    from fedshift.server_app.observer import Observer

_WORKER_MEMORY = 2 * 2**30


def count_workers(settings: Settings, busy: int, gpus: int) -> int:
    """One worker per GPU, or as many as the cores and the memory hold; never more than the `busy` clients."""
    if settings.workers != "auto":
        return settings.workers
    fitting = min(cores() // settings.threads, psutil.virtual_memory().available // _WORKER_MEMORY)
    return max(1, min(gpus or fitting, busy))


def _start_ray(scratch: Path, workers: int, gpus: int) -> None:
    import ray

    # Ray asks cloud metadata servers about the machine unless this file is in its home folder. So its daemons
    # get a home of their own, while the workers keep the user's, where the caches are.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home, os.environ["HOME"] = str(Path.home()), str(scratch)
    try:
        ray.init(
            address="local",
            num_cpus=workers,
            num_gpus=gpus,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=str(scratch),
        )
    finally:
        os.environ["HOME"] = home


def _simulate(job: "Job", observer: "Observer", scratch: Path) -> dict[str, Any]:
    import torch
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from fedshift.client_app.app import app as client_app
    from fedshift.server_app.run import serve

    settings = job.config.settings
    busy = settings.clients_per_round if job.config.method.scenario == "incremental" else len(settings.domains) - 1
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    workers = count_workers(settings, busy, gpus)
    observer.say(f"Starting Flower on Ray: {workers} worker(s) with {settings.threads} thread(s), {gpus} GPU(s).")
    torch.set_num_threads(1)  # The cores belong to the workers.
    logging.getLogger("flwr").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="ray")
    _start_ray(scratch, workers, gpus)

    server_app, ended = ServerApp(), threading.Event()
    outcomes: list[dict[str, Any] | Exception] = []

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        try:
            outcomes.append(serve(grid, job, observer))
        except Exception as error:
            outcomes.append(error)
        ended.set()

    def engine() -> None:
        resources: Any = {"num_cpus": 1, "num_gpus": 1 / math.ceil(workers / gpus) if gpus else 0.0}
        # Flower hands these to Ray as actor options. It would itself go on sending messages to a dead actor.
        resources |= {"max_restarts": -1, "max_task_retries": 2}
        try:
            # Flower hands out one message per node and poll, so there is a node for each busy client.
            run_simulation(server_app, client_app, max(busy, workers), backend_config={"client_resources": resources})
        except Exception as error:
            outcomes.append(error)
        ended.set()

    # The first to end decides. Flower's own shutdown takes seconds, and hangs if Ray has died.
    threading.Thread(target=engine, daemon=True).start()
    ended.wait()
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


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
