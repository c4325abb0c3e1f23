"""What a site remembers across runs: the noisy sums that it has released, and with whom it has unmasked a sum."""

import secrets
from collections import Counter, defaultdict
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from fedshift.common.errors import RefusalError, UserError
from fedshift.common.storage.files import read_json, write_json
from fedshift.common.storage.formats import LEDGER


class _Ledger(BaseModel):
    file: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.file
        try:
            return cls.model_validate(read_json(path, LEDGER)) if path.exists() else cls()
        except (UserError, ValidationError):
            raise RefusalError(f"its ledger {path.name} is damaged or from a newer fedshift; restore it") from None

    def write(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        write_json(folder / self.file, LEDGER, self.model_dump(exclude_defaults=True))


class Salt(_Ledger):
    """The site's secret for its hashes, its resamples and its private splits. With it, a known image could be found."""

    file = "salt.json"
    value: str = ""

    @classmethod
    def lasting(cls, folder: Path) -> str:
        salt = cls.read(folder)
        if not salt.value:
            salt = cls(value=secrets.token_hex(16))
            salt.write(folder)
        return salt.value


class Release(BaseModel):
    run: str
    domains: list[str]
    by_group: bool
    cost: float  # 1 / multiplier², from only that noise which the site's policy counts on
    place: str = ""  # a hash of where in its run it was released


class Budget(_Ledger):
    file = "budget.json"
    releases: dict[str, Release] = {}

    def cost(self) -> float:
        """Within a run, an image lies in one domain. Between runs the domains may be renamed, so the runs add up."""
        by_run = defaultdict[str, Counter[str]](Counter)
        for release in self.releases.values():
            if not release.by_group:
                by_run[release.run].update(dict.fromkeys(release.domains, release.cost))
        by_image = sum(max(costs.values(), default=0) for costs in by_run.values())
        return by_image + sum(release.cost for release in self.releases.values() if release.by_group)


class Membership(BaseModel):
    members: list[str]
    consenting: list[str]


class Sums(_Ledger):
    """Two sums that differ by one site expose it. So a site helps to unmask each sum for one group only."""

    file = "sums.json"
    by_place: dict[str, Membership] = {}  # by the run, round and stage
    # By a hash of the model, the stage and the site's domains, whatever the server calls the sum.
    by_content: dict[str, Membership] = {}

    def check(self, place: str, content: str, group: Membership, least: int, own: str) -> None:
        if place in self.by_place and (first := self.by_place[place].members) != group.members:
            raise RefusalError(f"this sum was unmasked over {', '.join(first)}, and another group would expose a site")
        earlier = self.by_content.get(content, group)
        consenting = {*earlier.consenting, *group.consenting}
        changed = set(earlier.members) ^ set(group.members)
        hidden = set(group.members) - consenting  # The server may come to know the values of the others.
        if changed - consenting or (changed and own in hidden and len(hidden) < least):
            raise RefusalError(
                f"it has answered the same question in a sum over {', '.join(earlier.members)}. A sum with or without "
                f"{', '.join(sorted(changed))} would expose a site that has not listed the record under `clear`"
            )
