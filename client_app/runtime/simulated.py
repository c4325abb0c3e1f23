"""The runtime of a simulation's worker."""

import json
from pathlib import Path
from typing import Any

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.policy import Policy
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.config.config import Config
from fedshift.common.models.lora import merged
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import save_tensors
from fedshift.common.training.devices import device_warning
from fedshift.datasets.partition.simulated_data import SimulatedData, deal


class SimulatedRuntime(ClientRuntime):
    """It holds all the data, and can play any client. Given a run's `folder`, it follows the listing there."""

    policy = Policy(strict=False, min_shard=0, min_group=2)
    run_name = "simulation"
    terms = ""

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        super().__init__(config)
        self._data = SimulatedData(config.settings, RunFolder(folder).listing if folder else None)
        self.corpus = self._data.corpus
        dealt = deal(self.corpus, config.settings)
        self.population, self.roster = dealt.population, dealt.roster
        self.config = config.completed_by(self.roster)

    def describe(self) -> dict[str, Any]:
        warning = device_warning(self.config.settings.device)
        notes = (*self.roster.notes, warning) if warning else self.roster.notes
        roster = self.roster.model_copy(update={"notes": notes})
        listing = self._data.listing(self.population)
        return {
            "roster": roster.model_dump_json(),
            "listing": listing.as_bytes(),
            "trained": json.dumps(listing.trained()),
        }

    def store(self, asked: Path) -> Path:
        return asked

    def private_folder(self, request: MessageConfig) -> Path:
        return self.state_store(request).folder / "privacy"

    def run_folder(self, request: MessageConfig) -> RunFolder:
        return RunFolder(request.store.parent)

    def keep(self, request: MessageConfig, weights: Tensors) -> None:
        """The run folder has the global weights, so only the client's own are added."""
        folder = self.run_folder(request)
        folder.site_weights.mkdir(exist_ok=True)
        own = self.local_part(merged(self.own_model(request, weights).state_dict()))
        save_tensors(folder.weights_of(request.client), own)
