"""Adding noise to a sum once, and keeping to the site's budget."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path

from fedshift.client_app.privacy.ledgers import Budget, Release
from fedshift.client_app.privacy.policy import Policy
from fedshift.common.config.settings import Settings
from fedshift.common.errors import RefusalError
from fedshift.common.method import Stage
from fedshift.common.privacy.noise import deviation, epsilon_of, release_cost, releases_per_task, with_noise
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.tensor_files import load_tensors, save_tensors

_ROUNDING = 1 + 1e-6


@dataclass(frozen=True)
class Occasion:
    """A place in a run at which a site releases one sum over these domains."""

    stage: Stage
    task: int
    round: int
    domains: list[str]

    @property
    def label(self) -> list[str | int]:
        """What tells it from the run's others on these domains. A stage that takes all the budget at once has none."""
        stage = self.stage
        if stage.every_round:
            return [self.task, stage.name, self.round]
        return [] if stage.budget == 1 and stage.to != "sampled" else [self.task, stage.name]


@dataclass
class Releases:
    folder: Path
    policy: Policy
    run: str

    def release(self, record: Tensors, occasion: Occasion, settings: Settings, sharers: int) -> Tensors:
        """A retry or a resume gets the same noisy sum again, whatever `record` is now. A second would spend twice."""
        standard_deviation = deviation(settings, occasion.stage, sharers)
        place = [self.run, settings.domains, [occasion.task, occasion.stage.to, *occasion.label]]
        key = _hash([*place, sorted(occasion.domains), sharers, standard_deviation])
        file = self.folder / "releases" / f"{key}.safetensors"
        noisy, header = load_tensors(file) if file.exists() else ({}, {"id": uuid.uuid4().hex})
        budget = Budget.read(self.folder)
        if header["id"] in budget.releases:
            return noisy

        entry = self._entry(occasion, settings, sharers).model_copy(update={"place": _hash(place)})
        if any(earlier.place == entry.place for earlier in budget.releases.values()):
            raise RefusalError("it has released this sum already, and cannot repeat that release on these terms")
        budget.releases[header["id"]] = entry
        self._check(budget)
        if not noisy:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            noisy = with_noise(record, standard_deviation)
            save_tensors(file, noisy, **header)
        budget.write(self.folder)
        return noisy

    def check_whole_run(self, first_rounds: list[Occasion], settings: Settings, sharers: int) -> None:
        """Before it spends anything, refuse a run that could not be finished. Nothing is written."""
        budget = Budget.read(self.folder)
        if not first_rounds or any(release.run == self.run for release in budget.releases.values()):
            return
        for occasion in first_rounds:
            planned = self._entry(occasion, settings, sharers)
            planned.cost *= releases_per_task(settings, occasion.stage)
            budget.releases[uuid.uuid4().hex] = planned
        self._check(budget)

    def spent(self) -> float:
        return epsilon_of(Budget.read(self.folder).cost(), self.policy.max_delta)

    def _entry(self, occasion: Occasion, settings: Settings, sharers: int) -> Release:
        """Its own share is 1 / sharers of the noise. It counts on no more shares than its policy says."""
        cost = release_cost(settings, occasion.stage) * sharers / min(sharers, self.policy.noise_sharers)
        return Release(run=self.run, domains=occasion.domains, by_group=settings.privacy_unit == "group", cost=cost)

    def _check(self, budget: Budget) -> None:
        limit = self.policy.max_epsilon
        if limit and (after := epsilon_of(budget.cost(), self.policy.max_delta)) > limit * _ROUNDING:
            raise RefusalError(
                f"this run would pass its privacy budget: it has spent ε = {self.spent():.3g} of {limit:g} at "
                f"δ = {self.policy.max_delta:g}, and would then have spent {after:.3g}, counting on the noise of "
                f"{self.policy.noise_sharers} site(s)"
            )


def _hash(about: object) -> str:
    return hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]
