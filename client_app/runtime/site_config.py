"""A real site's own configuration, which no message from the server can change."""

from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import Field, field_validator

from fedshift.client_app.privacy.approvals import Approvals
from fedshift.client_app.privacy.keyring import Keyring
from fedshift.client_app.privacy.policy import Policy
from fedshift.common.config.groups import TargetKnowledge
from fedshift.common.config.options import Role, keys_of, split_names
from fedshift.common.config.reading import GROUPING_RULES, FileSettings, Reading
from fedshift.common.config.settings import Settings, is_pretrained, keys_with
from fedshift.common.errors import RefusalError
from fedshift.common.machine import cores
from fedshift.common.models.pretrained import folder_name
from fedshift.common.plugins.references import file_of
from fedshift.common.protocol.site_messages import Heartbeat, Name, SiteRole
from fedshift.datasets.reading.dataset import read_dataset
from fedshift.strategies import is_built_in


class SiteConfig(Policy, FileSettings, TargetKnowledge):
    """The keys of a SuperNode's node config, as docs/guides/site.md describes them."""

    site: Name
    data: Path
    state: Path
    role: SiteRole = "any"
    domains: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # of domains and classes, which its administrator confirms to be no person's
    backbones: Path | None = None
    bundle: Path | None = None
    code: Path | None = None  # the folder of the files that came with the run
    allow_per_image: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int = Field(default_factory=cores, ge=1)

    _split_names = field_validator("domains", "names", mode="before")(split_names)

    def as_config(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    @property
    def private_folder(self) -> Path:
        return self.state / "privacy"

    @property
    def keyring(self) -> Keyring:
        if self.bundle is None:
            raise RefusalError("it has no bundle, and so no key for secure aggregation")
        return Keyring(self.site, self.bundle, self.private_folder, self.peers)

    @property
    def fixes_its_counts(self) -> bool:
        """Exact counts would get around a budget. All that a target sends lies outside it anyway."""
        return self.max_epsilon is not None and self.role != "target"

    def as_told(self, heartbeat: Heartbeat) -> Heartbeat:
        """Its progress counts images too."""
        return heartbeat.model_copy(update={"images": 0}) if self.fixes_its_counts else heartbeat

    @property
    def reading(self) -> Reading:
        """How a new run reads this site's files."""
        return Reading(**self.model_dump(include=set(FileSettings.model_fields)))

    def overrule(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The server's settings, with this site's own paths, limits and consent in place of the server's."""
        own = {key: value for key, value in self.model_dump(by_alias=True).items() if key in keys_with(Role.SITE)}
        if not asked.get("fall-back"):
            own = {key: value for key, value in own.items() if key not in keys_of(TargetKnowledge)}
        elif self.target_labels:
            own["target-labels"] = str((self.data if self.data.is_dir() else self.data.parent) / self.target_labels)
        own["group-by"] = self._group_by(asked["group-by"])
        if self.fixes_its_counts:  # Whether it withholds would tell the count.
            own["min-shard"] = 0
        own |= {"method": self._method(asked["method"]), "backbone": self._backbone(asked["backbone"])}
        if self.strict:
            own["compile"] = False  # It would start a compiler.
        return {key: value for key, value in asked.items() if key != "data"} | own

    def check_role(self, settings: Settings) -> None:
        """Once the server has chosen the run's target or the site to hold out, if there is one."""
        never_trains = self.site in (settings.target, settings.hold_out)
        if (self.role == "target" and not never_trains) or (self.role == "source" and self.site == settings.target):
            raise RefusalError(f"{self.site} takes part only as a {self.role}.")

    def _group_by(self, asked: str) -> str:
        """The server could dissolve the patients, or learn the counts of any column. It has a say only without any."""
        if self.group_by != "auto" or asked == "auto":
            return self.group_by
        if asked not in GROUPING_RULES:
            raise RefusalError(f"Only the site may group by {asked!a}, with `group-by` in its site.toml.")
        return "auto" if self.max_epsilon or _finds_groups(self) else asked

    def _backbone(self, asked: str) -> str:
        """A strict site downloads nothing, so it takes pretrained weights from its bundle alone."""
        if file_of(asked):
            return self._submitted(asked)
        is_a_path = asked.startswith(("/", ".", "~"))
        if not (is_a_path or (self.strict and is_pretrained(asked))):
            return asked
        name = PurePosixPath(asked).name if is_a_path else folder_name(asked)
        if self.backbones is None or name in ("", "..") or not (self.backbones / name).is_dir():
            why = "The backbone is a local folder" if is_a_path else "A strict site downloads nothing"
            raise RefusalError(
                f"{why}, so {self.site} needs a copy in its backbones/{name}. `fedshift deploy backbone` makes one."
            )
        return str(self.backbones / name)

    def _method(self, asked: str) -> str:
        if file_of(asked):
            return self._submitted(asked)
        if self.strict and not is_built_in(asked):
            raise RefusalError(f"A strict site does not import {asked!a}. Send the method as a file, for approval.")
        return asked

    def _submitted(self, reference: str) -> str:
        """A Python file can only be one that came with the run."""
        place, _, name = reference.rpartition(":")
        file = PurePosixPath(place).name
        if not (path := self._own_copy(PurePosixPath(place))):
            raise RefusalError(f"The file {file} did not come with the run.")
        approved = Approvals(self.bundle).names_in(path.read_bytes()) if self.bundle else []
        if self.strict and name not in approved:
            raise RefusalError(f"It is strict, and has not approved {name!a} in {file!a}.")
        return f"{path}:{name}"

    def _own_copy(self, servers: PurePosixPath) -> Path | None:
        """The file of the run's code whose path is the longest end of the server's."""
        if self.code is None:
            return None
        files = [path.relative_to(self.code).parts for path in self.code.rglob("*.py")]
        ends = [parts for parts in files if servers.parts[-len(parts) :] == parts]
        return self.code.joinpath(*max(ends, key=len)) if ends else None


@lru_cache(maxsize=1)
def _finds_groups(node: SiteConfig) -> bool:
    domains = read_dataset(node.data, node.reading, node.domains, name=node.site).domains
    return any(item.group for items in domains.values() for item in items)
