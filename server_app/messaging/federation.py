"""The clients of a run, as the schedule sees them, and their simulated form."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedshift.common.config.resolve import Job
from fedshift.common.errors import RunError, UserError
from fedshift.common.flower.pooled_grid import PooledGrid
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.records import WEIGHTS, Tensors
from fedshift.common.protocol.roster import Roster
from fedshift.common.protocol.wire import addressed, pack
from fedshift.common.results.trained_images import Hashes, load_trained, save_trained
from fedshift.common.storage.files import write_atomically
from fedshift.common.storage.run_folder import RunFolder
from fedshift.server_app.messaging.exchange import Exchange, Fault, Pace, exchange, no_fault
from fedshift.server_app.reporting.observer import Observer

NODE_WAIT = 120
_MOST_NODES = 256
_LEAST_IN_FLIGHT = 10


class Federation(ABC):
    poll: float  # seconds between looks for replies
    attempts: int  # at a stage that has too few usable replies
    scores_need_all: bool
    has_real_sites: bool
    in_flight: int  # the most messages that are unanswered at once
    run_name = "simulation"  # by which the clients know the run

    def __init__(self, grid: Grid, job: Job, observer: Observer) -> None:
        self.grid = grid
        self.job = job
        self.observer = observer
        self.timeout = job.config.settings.round_timeout
        self.code = job.config.code_hash()
        # What every message carries, so that a node needs no memory of earlier ones.
        self.preamble = {"launch": uuid.uuid4().hex, "settings": json.dumps(job.config.as_table()), "code": self.code}

    @abstractmethod
    def ask_before_the_run(self, about: str) -> list[Message]:
        """A question about the files, for which no image is made ready. Whoever holds some replies."""

    @abstractmethod
    def greet(self) -> Roster:
        """Learn who holds what."""

    @abstractmethod
    def assign(self, clients: Sequence[str], needed: int) -> dict[str, int]:
        """The node of each client that can be reached, after waiting for `needed` of them."""

    def allow_restart(self, clients: Sequence[str]) -> None:  # noqa: B027
        """Give those of the clients that are offline the time that a restart takes."""

    def announce(self, plan: MaskingPlan, lines: list[str]) -> None:  # noqa: B027
        """Tell the operator these `lines`, and the sites the plan, before anything is asked of them."""

    def check_backbone(self, frozen: str) -> None:  # noqa: B027
        """Refuse clients whose frozen blocks do not have the server's fingerprint."""

    @abstractmethod
    def begin(self, folder: RunFolder) -> None:
        """Store what the clients have said of their images, now that the run has its folder."""

    def facts(self) -> dict[str, Any]:
        """What results.json says of this federation."""
        return {}

    @abstractmethod
    def deliver(self, weights: Tensors, order: dict[str, Any], has_local_weights: bool) -> Exchange:
        """Hand the final weights to the clients that keep a model."""

    def exchange(self, messages: Iterable[Message], fault: Fault = no_fault) -> Exchange:
        return exchange(self.grid, messages, fault, self.pace, None)

    @property
    def pace(self) -> Pace:
        return Pace(self.timeout, self.poll, self.in_flight)

    def query(self, name: str, node: int, **more: Any) -> Message:
        return addressed({name: node}, MessageType.QUERY, self.preamble | more, {})[0]

    def deliveries(self, nodes: dict[str, int], weights: Tensors, order: dict[str, Any]) -> list[Message]:
        messages = [self.query(name, node, **order) for name, node in nodes.items()]
        arrays = pack(weights)
        for message in messages:
            message.content[WEIGHTS] = arrays
            message.metadata.message_type = f"{MessageType.QUERY}.deliver"
        return messages


class Simulation(Federation):
    """Any node can play any client."""

    attempts = 1
    in_flight = _MOST_NODES
    scores_need_all, has_real_sites = True, False

    def __init__(self, grid: Grid, job: Job, observer: Observer) -> None:
        super().__init__(grid, job, observer)
        self.poll = 0 if isinstance(grid, PooledGrid) else 0.02  # Such a grid waits for a reply itself.

    def ask_before_the_run(self, about: str) -> list[Message]:
        answered = self.exchange([self.query("a node", self._connected()[0], about=about)])
        if not answered.replies:
            raise RunError(f"The data could not be described.\n{answered.explain()}")
        return list(answered.replies.values())

    def greet(self) -> Roster:
        """One node describes the data. The others are asked too, so that every worker gets ready meanwhile."""
        self.preamble["store"] = str(RunFolder(self.job.out).sites)
        nodes = {f"node {node}": node for node in self._connected()[:_MOST_NODES]}
        first = next(iter(nodes))
        answered = self.exchange(self.query(name, node, describe=name == first) for name, node in nodes.items())
        if first not in answered.replies:
            raise RunError(f"The data could not be described.\n{answered.explain()}")
        answers: dict[int, Any] = {nodes[name]: reply.content["config"] for name, reply in answered.replies.items()}
        self._nodes = sorted(answers, key=lambda node: answers[node]["partition"])
        self.in_flight = max(_LEAST_IN_FLIGHT, 2 * len(self._nodes))
        self.roster = Roster.model_validate_json(answers[nodes[first]]["roster"])
        self._listing: bytes = answers[nodes[first]]["listing"]
        self._trained: Hashes = json.loads(answers[nodes[first]]["trained"])
        return self.roster

    def begin(self, folder: RunFolder) -> None:
        write_atomically(folder.listing, self._listing)
        earlier = self.job.config.settings.init_from
        inherited = load_trained(RunFolder(Path(earlier)).trained) if earlier else {}
        save_trained(folder.trained, inherited, load_trained(folder.trained), self._trained)

    def deliver(self, weights: Tensors, order: dict[str, Any], has_local_weights: bool) -> Exchange:
        """The run folder has the model already, unless the clients have weights of their own to add to it."""
        names = [member.name for member in self.roster.members] if has_local_weights else []
        result = self.exchange(self.deliveries(self.assign(names, 0), weights, order))
        if result.dropped:
            raise RunError(f"Not every client has saved its model. Use --resume to ask again.\n{result.explain()}")
        return result

    def assign(self, clients: Sequence[str], needed: int) -> dict[str, int]:
        """Flower serves nodes by partition, so clients start in this order."""
        return {client: self._nodes[place % len(self._nodes)] for place, client in enumerate(clients)}

    def exchange(self, messages: Iterable[Message], fault: Fault = no_fault) -> Exchange:
        """What one simulated client refuses, all will, so the run ends. A crash here is a bug, so that ends it too."""
        result = super().exchange(messages, fault)
        if result.refused:
            raise UserError(result.dropped[min(result.refused)])
        if result.crashed and not self.job.config.settings.allow_crashes:
            raise RunError(f"A client crashed.\n{result.explain()}\nTo go on without such clients, set a quorum.")
        return result

    def _connected(self) -> list[int]:
        """The nodes, once there are some and their number has stopped growing."""
        patience = min(self.timeout, NODE_WAIT)
        deadline = time.monotonic() + patience
        known: list[int] = []
        while len(nodes := list(self.grid.get_node_ids())) > len(known) or not nodes:
            if not nodes and time.monotonic() > deadline:
                raise RunError(f"No SuperNode connected within {patience:g} s.")
            known = nodes
            time.sleep(0.02)
        return nodes
