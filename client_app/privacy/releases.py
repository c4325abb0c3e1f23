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
from fedshift.common.privacy.noise import deviation, epsilon_of, release_cost, with_noise
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.tensor_files import load_tensors, save_tensors

_ROUNDING = 1 + 1e-6


@dataclass
class Releases:
    folder: Path
    policy: Policy
    run: str

    def release(
        self,
        record: Tensors,
        sensitivity: float,
        domains: list[str],
        settings: Settings,
        sharers: int,
        place: tuple[int, str],
    ) -> Tensors:
        """A retry or a resume gets the first noise again: a second draw would spend the budget twice.

        `place` is the task and the audience. Any other sum gets a new draw, since the others' noise is new there.
        """
        standard_deviation = deviation(settings, sensitivity, sharers)
        about = [self.run, settings.domains, place, sorted(domains), sharers, standard_deviation]
        key = hashlib.sha256(json.dumps(about).encode()).hexdigest()
        file = self.folder / "releases" / f"{key[:32]}.safetensors"
        noisy, header = load_tensors(file) if file.exists() else ({}, {"id": uuid.uuid4().hex})
        budget = Budget.read(self.folder)
        if header["id"] not in budget.releases:
            # Its own share is 1 / sharers of the noise. It counts on no more shares than its policy says.
            cost = release_cost(settings) * sharers / min(sharers, self.policy.noise_sharers)
            by_group = settings.privacy_unit == "group"
            charged = self.charge(header["id"], Release(run=self.run, domains=domains, by_group=by_group, cost=cost))
            if not noisy:
                file.parent.mkdir(0o700, parents=True, exist_ok=True)
                noisy = with_noise(record, standard_deviation)
                save_tensors(file, noisy, **header)
            charged.write(self.folder)
        return noisy

    def charge(self, key: str, release: Release) -> Budget:
        """The ledger with the release in it, unless that passes the budget. Nothing is written."""
        budget = Budget.read(self.folder)
        limit = self.policy.max_epsilon
        before = self.spent()
        budget.releases[key] = release
        if limit and (after := epsilon_of(budget.cost(), self.policy.max_delta)) > limit * _ROUNDING:
            raise RefusalError(
                f"this run would pass its privacy budget: it has spent ε = {before:.3g} of {limit:g} at "
                f"δ = {self.policy.max_delta:g}, and would then have spent {after:.3g}, counting on the noise of "
                f"{self.policy.noise_sharers} site(s)"
            )
        return budget

    def spent(self) -> float:
        return epsilon_of(Budget.read(self.folder).cost(), self.policy.max_delta)
