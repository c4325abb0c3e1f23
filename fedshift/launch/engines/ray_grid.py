"""A Flower Grid that runs the ClientApp in Ray actors."""

from queue import SimpleQueue
from typing import Any

import ray
from flwr.app import Context, Message

from fedshift.client_app.worker import answer_in_a_worker
from fedshift.common.flower.pooled_grid import RETRIES, PooledGrid
from fedshift.launch.engines.cluster import Pool


class ClientAppActor:
    def answer(self, message: Message, context: Context) -> Message:
        return answer_in_a_worker(message, context)


class RayGrid(PooledGrid):
    """Ray replaces an actor that dies, and gives it its message again."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.workers)
        actor: Any = ray.remote(ClientAppActor).options(
            num_cpus=pool.cpus_each,
            num_gpus=pool.gpus_each,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
            max_task_retries=RETRIES,
        )
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(pool.workers):
            self._idle.put(actor.remote())

    def _ask_a_worker(self, message: Message, context: Context) -> Message:
        actor = self._idle.get()
        try:
            return ray.get(actor.answer.remote(message, context))
        finally:
            self._idle.put(actor)
