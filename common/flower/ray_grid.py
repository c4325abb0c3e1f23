"""A Flower Grid over the Ray backend of Flower's simulation."""

from collections.abc import Callable
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

from fedshift.common.flower.pooled_grid import RETRIES, PooledGrid


class RayGrid(PooledGrid):
    def __init__(self, load_app: Callable[[], ClientApp], cpus_each: float, gpus_each: float) -> None:
        resources: Any = {"num_cpus": cpus_each, "num_gpus": gpus_each}
        # Flower hands these to Ray as actor options. It would itself go on sending messages to a dead actor.
        self._backend = RayBackend({"client_resources": resources | {"max_restarts": -1, "max_task_retries": RETRIES}})
        self._backend.build(load_app)
        super().__init__(self._backend.num_workers)

    def _ask_a_worker(self, message: Message, context: Context) -> Message:
        return self._backend.process_message(message, context)[0]
