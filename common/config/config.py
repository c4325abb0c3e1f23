"""A method with all its settings, and the network that they describe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedshift.common.config.options import MethodOptions
from fedshift.common.config.request import WRITTEN_BY
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.method import CosineNet, Method, Server, Setup, Trunk
from fedshift.common.models.architecture import Architecture
from fedshift.common.models.backbone import Backbone, build_backbone
from fedshift.common.models.trunk import MissingPartError
from fedshift.common.plugins.references import file_of, load_file
from fedshift.common.plugins.source_hash import source_hash
from fedshift.common.protocol.roster import Roster
from fedshift.common.scenarios import Scenario, find_scenario
from fedshift.common.training.seeds import seeded
from fedshift.common.version import VERSION

FindMethod = Callable[[str | None], type[Method]]


@dataclass(frozen=True)
class Config:
    """A method with all its settings."""

    method: type[Method]
    settings: Settings
    options: MethodOptions

    @property
    def scenario(self) -> Scenario:
        return find_scenario(self.settings.scenario)

    def as_table(self) -> dict[str, Any]:
        """What config.toml holds. The method's own settings have a table of their own, so names cannot clash."""
        common, own = (
            part.model_dump(mode="json", by_alias=True, exclude_none=True) for part in (self.settings, self.options)
        )
        wanted = self.scenario.keys
        used = {key: value for key, value in common.items() if key in wanted and value != []}
        return {WRITTEN_BY: VERSION, **used, "options": own}

    def code_hash(self) -> str:
        """Of an outside method's and an outside backbone's source. Empty if both are built in."""
        method = self.method
        parts = (method, method.server, method.client, method.options)
        classes = {each for part in parts for each in part.__mro__} - {*Server.__mro__, *MethodOptions.__mro__}
        backbone = file_of(self.settings.backbone)
        return source_hash(classes, [load_file(Path(backbone))] if backbone else [])

    def completed_by(self, roster: Roster) -> "Config":
        """Fill in what only the data can tell."""
        found = roster.model_dump(include={"domains", "target", "hold_out", "class_tasks"})
        settings = self.settings
        if settings.epsilon and settings.privacy_unit is None:
            found["privacy_unit"] = "group" if roster.has_groups else "image"
        if settings.epsilon and settings.privacy_unit == "group" and not (roster.has_groups or settings.init_from):
            raise UserError("privacy-unit=group would protect only images: the data has no groups. Set `group-by`.")
        return replace(self, settings=settings.model_copy(update=found))

    def setup(self, classes: tuple[str, ...]) -> Setup:
        return Setup(self.scenario.as_methods_see(self.settings), self.options, classes)

    def local_weights(self, model: nn.Module) -> frozenset[str]:
        """The names of the tensors that stay at each site."""
        names = frozenset(self.method().local_weights(model))
        if unknown := names - model.state_dict().keys():
            raise UserError(f"{self.method.name} keeps '{min(unknown)}' at the site, but its model has no such weight.")
        return names

    def build_backbone(self, saved: Architecture | None = None) -> Backbone:
        with seeded(self.settings.seed, "model"):
            backbone = build_backbone(self.settings, saved)
            backbone.generator_state = torch.get_rng_state()
        return backbone

    def build_model(self, backbone: Backbone, setup: Setup) -> nn.Module:
        """The untrained network, which is the same in every process."""
        with seeded(self.settings.seed, "model"):
            torch.set_rng_state(backbone.generator_state)
            try:
                model = self.method().build_model(backbone.trunk, setup)
            except MissingPartError as part:
                raise UserError(
                    f"{self.method.name} needs a backbone with {part}, but {self.settings.backbone} gives only "
                    "features. Choose another backbone or method; docs/guides/backbones.md says which go together."
                ) from None
        for module in model.modules() if self.starts_from_a_head(model) else ():
            if isinstance(module, Trunk | CosineNet):
                module.prepare_for_a_start()
        return model

    def starts_from_a_head(self, model: nn.Module) -> bool:
        """A network without `start_from` begins untrained."""
        is_wanted = self.settings.closed_form_start and not self.method.server.closed_form
        return is_wanted and hasattr(model, "start_from")

    def build(self, classes: tuple[str, ...], saved: Architecture | None = None) -> tuple[Setup, Backbone, nn.Module]:
        setup = self.setup(classes)
        backbone = self.build_backbone(saved)
        return setup, backbone, self.build_model(backbone, setup)
