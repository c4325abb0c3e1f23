"""A real site's own configuration, which no message from the server can change."""

import sys
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import Field, field_validator

from fedshift.client_app.privacy.policy import Policy
from fedshift.common.config.options import Role, split_names
from fedshift.common.config.reading import GROUPING_RULES, FileSettings, Reading
from fedshift.common.config.settings import Settings, is_pretrained, keys_with
from fedshift.common.errors import UserError
from fedshift.common.machine import cores
from fedshift.common.models.pretrained import folder_name
from fedshift.common.outside import file_of
from fedshift.common.sites import Name, SiteRole
from fedshift.datasets.dicom_tags import PATIENT, tag_named
from fedshift.strategies import is_built_in


class Node(Policy, FileSettings):
    """The keys of a SuperNode's node config, as docs/guides/deployment.md describes them."""

    site: Name
    data: Path
    state: Path
    role: SiteRole = "any"
    domains: tuple[str, ...] = ()
    backbones: Path | None = None
    bundle: Path | None = None
    code: Path | None = None  # at a strict site, the folder of the approved files that came with the run
    allow_per_image: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int = Field(default_factory=cores, ge=1)

    _split_names = field_validator("domains", mode="before")(split_names)

    def as_config(self) -> dict[str, Any]:
        """Flower's node config holds no lists."""
        values = self.model_dump(mode="json", by_alias=True, exclude_none=True)
        return {key: ",".join(value) if isinstance(value, list) else value for key, value in values.items()}

    @property
    def private_folder(self) -> Path:
        return self.state / "privacy"

    @property
    def reading(self) -> Reading:
        """How a new run reads this site's files."""
        return Reading(**self.model_dump(include=set(FileSettings.model_fields)))

    def overrule(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The server's settings, with this site's own paths, limits and consent in place of the server's."""
        own = {key: value for key, value in self.model_dump(by_alias=True).items() if key in keys_with(Role.SITE)}
        if self.group_by == "auto" and not self.max_epsilon:  # A budget is for the site's own groups.
            own["group-by"] = _unless_a_header(asked["group-by"])
        own["min-shard"] = max(asked["min-shard"], self.min_shard)
        own |= {"method": self._method(asked["method"]), "backbone": self._backbone(asked["backbone"])}
        if self.strict:
            own["compile"] = False  # It would start a compiler.
        return {key: value for key, value in asked.items() if key != "data"} | own

    def check_role(self, settings: Settings) -> None:
        """Once the server has chosen the run's target or the site to hold out, if there is one."""
        never_trains = self.site in (settings.target, settings.hold_out)
        if (self.role == "target" and not never_trains) or (self.role == "source" and self.site == settings.target):
            raise UserError(f"{self.site} takes part only as a {self.role}.")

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
            raise UserError(
                f"{why}, so {self.site} needs a copy in its backbones/{name}. `fedshift deploy backbone` makes one."
            )
        return str(self.backbones / name)

    def _method(self, asked: str) -> str:
        if file_of(asked):
            return self._submitted(asked)
        if self.strict and not is_built_in(asked):
            raise UserError(f"A strict site does not import {asked!a}. Send the method as a file, for approval.")
        return asked

    def _submitted(self, reference: str) -> str:
        """A Python file can only be one that came with the run. Flower puts those first on the import path."""
        file, _, name = reference.rpartition(":")
        parts = [part for part in PurePosixPath(file).parts if part != ".." and "/" not in part]
        folder = self.code if self.strict else Path(sys.path[0])
        for start in range(len(parts)):
            if folder and (candidate := folder.joinpath(*parts[start:])).is_file():
                return f"{candidate}:{name}"
        raise UserError(f"The file {parts[-1]} did not come with the run.")


def _unless_a_header(group_by: str) -> str:
    """The server learns how many groups there are, so it may not count the values of just any DICOM tag."""
    if group_by not in GROUPING_RULES and tag_named(group_by) not in (None, tag_named(PATIENT)):
        raise UserError(f"Only the site may group by the DICOM tag {group_by!a}, with `group-by` in its site.toml.")
    return group_by
