"""The processes in which `flwr run` loads an app, and what an app can mend in them."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from flwr.supercore.exit import add_exit_handler
from flwr.superlink.grid import InMemoryGrid

from fedshift.common.flower.pooled_grid import RETRIES

_RAYS_VARIABLES = {
    "RAY_ADDRESS": "local",  # Otherwise Ray joins the cluster that was last started here, even a dead one.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Otherwise it hides the GPUs from workers that have reserved none.
    "RAY_USAGE_STATS_ENABLED": "0",
}


def app_folder() -> Path:
    """Flower puts the folder into which it has unpacked the app first on the import path."""
    return next((Path(folder) for folder in sys.path if Path(folder, "pyproject.toml").is_file()), Path.cwd())


def is_simulated(grid: Grid) -> bool:
    return isinstance(grid, InMemoryGrid)


def on_exit(handler: Callable[[], None]) -> None:
    """Flower ends a process without unwinding the ServerApp, as on `flwr stop`."""
    add_exit_handler(handler, run_before_force_exit=True)


def prepare_the_simulation() -> None:
    """Flower's simulation loads the ClientApp before it starts Ray. In any other process, this does nothing."""
    if sys.argv[0].endswith("flwr-simulation"):
        _prepare_ray()


@cache
def _prepare_ray() -> None:
    from flwr.simulation.ray_transport.ray_actor import ClientAppActor

    os.environ.update(_RAYS_VARIABLES | dict(os.environ))
    actor: Any = ClientAppActor
    actor._default_options.update(max_restarts=-1, max_task_retries=RETRIES)
    if os.environ["RAY_ADDRESS"] == "local":
        _keep_ray_on_this_machine()


@cache
def _home_for_ray() -> tempfile.TemporaryDirectory[str]:
    """Ray's dashboard process asks cloud metadata servers about the machine, unless this file is in its home."""
    home = tempfile.TemporaryDirectory(prefix="fedshift-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    on_exit(home.cleanup)
    return home


def _keep_ray_on_this_machine() -> None:
    from ray._private import ray_constants, services

    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray has read that variable already.
    start = services.start_ray_process

    def start_with_a_home(command: list[str], process_type: str, *more: Any, **named: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            named["env_updates"] = {"HOME": _home_for_ray().name}
        return start(command, process_type, *more, **named)

    services.start_ray_process = start_with_a_home
