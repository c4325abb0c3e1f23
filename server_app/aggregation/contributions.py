"""What each site or domain has added to a closed-form run, kept so that it can be taken out again."""

import hashlib
from dataclasses import dataclass, field

from pydantic import BaseModel

from fedshift.common.config.settings import Settings
from fedshift.common.method import Replies, Update
from fedshift.common.protocol.records import Tensors
from fedshift.common.protocol.roster import Roster
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import save_groups


class Contribution(BaseModel):
    """Its sums are in `file`, in the run's folder of contributions."""

    file: str
    domains: tuple[str, ...]
    sites: tuple[str, ...]  # real ones; several if the server has only their total
    classes: tuple[str, ...]  # of the run that it was made in
    noise: float = 0.0
    # Of a masked sum over real sites:
    held: dict[str, tuple[str, ...]] = {}  # each site's domains in it
    own_file: str = ""  # in which each site has its own part, among the contributions of its own run folder
    sharers: int = 1  # how many of them together have added the whole noise


@dataclass
class ContributionStore:
    """It serves one stage. `domain` is that of the task, or None if all domains train together."""

    folder: RunFolder
    settings: Settings
    roster: Roster
    domain: str | None
    own_file: str = ""  # as in a Contribution
    _kept: dict[str, Contribution] = field(default_factory=dict)

    def keep_own(self, update: Update) -> None:
        """A client's own sums. The shards of a simulated domain are kept as one, since there may be thousands."""
        if self.settings.deployed or self.domain is None:
            self._keep([update.client], update.records)

    def finish(self, replies: Replies, sharers: int) -> list[Contribution]:
        if self._kept:
            noise = replies.noise / len(self._kept) ** 0.5
            return [self._kept[name].model_copy(update={"noise": noise}) for name in sorted(self._kept)]
        if self.domain is None and not self.settings.deployed:  # Nobody has kept the parts of this masked sum.
            return []
        clients = [update.client for update in replies.updates]
        held = {client: self._domains_of(client) for client in clients if self.settings.deployed}
        more = {"noise": replies.noise, "held": held, "own_file": self.own_file, "sharers": sharers}
        return [self._keep(clients, replies.totals).model_copy(update=more)]

    def _domains_of(self, client: str) -> tuple[str, ...]:
        if self.domain:
            return (self.domain,)
        (member,) = [member for member in self.roster.members if member.name == client]
        return member.domains or self.roster.held.get(client, (client,))

    def _keep(self, clients: list[str], records: dict[str, Tensors]) -> Contribution:
        domains = tuple(dict.fromkeys(name for client in clients for name in self._domains_of(client)))
        sites = tuple(clients) if self.settings.deployed else ()
        owner = (domains, sites) if self.domain else (domains, sites, clients)
        file = f"{hashlib.sha256(ascii(owner).encode()).hexdigest()[:16]}.safetensors"
        self.folder.contributions.mkdir(exist_ok=True)
        save_groups(self.folder.contributions / file, records)
        self._kept[clients[0]] = Contribution(file=file, domains=domains, sites=sites, classes=self.roster.classes)
        return self._kept[clients[0]]
