"""What a worker process prepares once per run: the images, the backbone and an untrained model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedshift.client_app.loading.loader import Loader
from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.identity import Identity
from fedshift.client_app.privacy.patients import count_patients, hash_folds, without_thin_folds
from fedshift.client_app.privacy.policy import Policy
from fedshift.client_app.state import StateStore
from fedshift.common.errors import RefusalError
from fedshift.common.method import Setup, Trunk
from fedshift.common.method.fixed import FixedWeights
from fedshift.common.method.traffic import NEW_IMAGES_ONLY
from fedshift.common.method.weights import copy_of
from fedshift.common.networks.axes import declared_axes, extended, hide_classes
from fedshift.common.networks.with_site_head import WithSiteHead
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.training.devices import can_compile
from fedshift.common.training.normalisation import measure_statistics
from fedshift.datasets.partition.clients import Holdings, Partitioner, Rows, count
from fedshift.datasets.scenarios import partitioner_for

LOCAL = "fedshift/local weights"  # their record in a client's stored state


class ClientRuntime(Loader, ABC):
    population: dict[str, Holdings]  # the clients that it can play
    policy: Policy
    run_name: str
    terms: str  # a hash of all that the server has said of the run, on which the clients of a masked sum must agree

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the server learns about the data."""

    @abstractmethod
    def store(self, asked: Path) -> Path:
        """The folder for its clients' state, given the one that the server names."""

    @abstractmethod
    def private_folder(self, request: MessageConfig) -> Path:
        """For the client's ledgers, and its secrets during a masked sum."""

    @abstractmethod
    def run_folder(self, request: MessageConfig) -> RunFolder:
        """Where the client's own head and weights are kept."""

    def keep_summary(self, summary: Tensors) -> None:
        """Save the summary of the sources' features beside the target's final model."""

    def keep_own_sums(self, task: int, records: dict[str, Tensors]) -> None:
        """Save what goes into a masked sum of a closed-form method. With that, the site can withdraw later."""

    def identity(self) -> Identity:
        return Identity()

    def check_announced(self, records: Iterable[str], task: int) -> None:
        """Refuse to send these records unmasked, unless the server has said so before the run."""

    def check_unfinished(self) -> None:
        """Refuse to train under the name of a run whose model has been delivered."""

    def check_budget(self, sharers: int) -> None:
        """Refuse a run whose releases would not all fit, if that many sites share the noise."""

    def keyed(self, units: np.ndarray) -> np.ndarray:
        """The numbers that seed each group's weights in the resamples."""
        return units

    def count_to_tell(self, rows: Rows) -> int:
        """How many images the server takes these to be."""
        return count(rows)

    def fit_to_train(self, rows: Rows, is_masked: bool) -> Rows:
        return rows

    def folds(self, rows: Rows, parts: int) -> Tensor:
        if self.config.settings.epsilon:  # No patient may move another, as the joining of thin folds would.
            return super().folds(rows, parts)
        return torch.from_numpy(np.concatenate([self._folds_of(name, parts)[part] for name, part in rows.items()]))

    def _folds_of(self, name: str, count: int) -> np.ndarray:
        """For each row of a domain. Sums by fold must not describe fewer patients than a real site's sums may.

        A simulation keeps to that rule too, so that it gives a deployment's model. Only its comparisons do not.
        """
        holdings = self.population.values()
        domain = self.corpus.domains[name]
        trained = np.unique(np.concatenate([rows[name] for each in holdings for rows in each.train if name in rows]))
        if self.config.settings.study:
            folds = next(each.folds[name] for each in holdings if name in each.folds).copy()
            policy = self.policy
        else:
            folds = hash_folds(domain.group_of(np.arange(len(domain.labels))), count)
            policy = max(self.policy, Policy(), key=lambda each: each.min_shard)
        labels = domain.labels[trained]
        needs = [(labels == label, policy.min_cell) for label in np.unique(labels)]
        needs.append((np.ones(len(trained), dtype=bool), policy.min_shard))
        folds[trained] = without_thin_folds(folds[trained], domain.group_of(trained), needs)
        return folds

    def has_too_few(self, rows: Rows) -> bool:
        return count(rows) < self.config.settings.min_shard or self._lacks_patients(rows)

    def with_enough_patients(self, rows: Rows) -> Rows:
        """The domains of which scores may be sent."""
        return {name: part for name, part in rows.items() if not self._lacks_patients({name: part})}

    def _lacks_patients(self, rows: Rows) -> bool:
        return bool(self.policy.min_shard) and count_patients(self.corpus, rows) < self.policy.min_shard

    def own_names(self, domains: Iterable[str]) -> list[str]:
        """A ledger must know a domain again, however the next run spells it."""
        return list(domains)

    def training_rows(self, request: MessageConfig) -> Rows:
        return self.rows_for(request.client, request.task, request.audience)

    def rows_for(self, client: str, task: int, audience: str) -> Rows:
        rows = self.population[client].train[task]
        return self.partitioner.arrived(rows, task) if audience in NEW_IMAGES_ONLY else rows

    @property
    def partitioner(self) -> Partitioner:
        return partitioner_for(self.config.settings)

    def on_device(self, records: dict[str, Tensors]) -> dict[str, Tensors]:
        return {name: {key: t.to(self.device) for key, t in record.items()} for name, record in records.items()}

    def state_store(self, request: MessageConfig) -> StateStore:
        return StateStore(self.store(request.store), request.client)

    def load_state(self, request: MessageConfig) -> dict[str, Tensors]:
        """Under `--init-from`, the client's own weights gain untrained entries for new classes and tasks."""
        stored = self.state_store(request).load(request.step, at_least=request.stored.get(request.client))
        state = self.on_device(stored)
        if own := state.get(LOCAL):
            axes = declared_axes(self._untrained, "task_axes") | declared_axes(self._untrained, "class_axes")
            fresh = self._untrained.state_dict()
            own |= {name: extended(own[name], fresh[name], axes[name]) for name in own.keys() & axes.keys()}
        return state

    @cached_property
    def setup(self) -> Setup:
        return self.config.setup(self.corpus.classes)

    @cached_property
    def _untrained(self) -> nn.Module:
        model = self.config.build_model(self.backbone, self.setup)
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @cached_property
    def local(self) -> frozenset[str]:
        """The names of the weights that never travel."""
        return self.config.local_weights(self._untrained)

    def local_part(self, weights: Tensors) -> Tensors:
        return {name: tensor for name, tensor in weights.items() if name in self.local}

    @cached_property
    def fixed(self) -> FixedWeights:
        return FixedWeights(self._untrained)

    def load_weights(self, model: nn.Module, request: MessageConfig, weights: Tensors, own: Tensors | None) -> Tensors:
        """Give the model the global weights with the client's own, or a start for those. Return the whole set."""
        template = model.state_dict()
        whole = self.fixed.put_back(weights, template)
        if whole is not weights and request.fixed != self.fixed.fingerprint:
            raise RefusalError("the weights that do not train are not the server's. Both need the same PyTorch.")
        model.load_state_dict(whole | (self.local_part(template) if own is None else own))
        if own is None and self.local:
            self.config.method().start_local_weights(model)
        return whole | {name: tensor.clone() for name, tensor in self.local_part(model.state_dict()).items()}

    def own_model(self, request: MessageConfig, weights: Tensors) -> nn.Module:
        """The global weights with the client's own. One that has never trained measures statistics on its images."""
        model = self.fresh_model(request.task)
        own = self.load_state(request).get(LOCAL) if self.local else {}
        self.load_weights(model, request, weights, own)
        holdings = self.population[request.client]
        is_stale = own is None or (self.local and self.config.settings.remeasure)
        to_score = holdings.scored[request.task] or self.partitioner.ahead(holdings, request.task)
        if is_stale and (rows := holdings.train[request.task] or to_score):
            measure_statistics(model, self.local, self.images(rows, labelled=False))
        return model

    def model_to_score(self, request: MessageConfig, weights: Tensors) -> nn.Module:
        return self.with_own_head(request, self.own_model(request, weights))

    def with_own_head(self, request: MessageConfig, model: nn.Module) -> nn.Module:
        """If that is asked for, and the site has one."""
        head = self.run_folder(request).head_of(request.client)
        if request.own_heads and head.exists():
            return WithSiteHead(model, self.config.method, head).to(self.device)
        return model

    def fresh_model(self, task: int | None = None) -> nn.Module:
        """A copy, so that no client's changes reach the next. It knows the classes of `task`, by default the last."""
        model = copy_of(self._untrained)
        settings = self.config.settings
        hide_classes(model, settings.awaited(len(settings.domains) - 1 if task is None else task))
        # Opacus cannot take each image's gradient through a compiled block.
        if settings.compile and not settings.epsilon and can_compile(self.device):
            # Block by block, since methods call into the middle of a trunk.
            for block in (b for trunk in model.modules() if isinstance(trunk, Trunk) for b in trunk.blocks):
                block.compile()
        return model
