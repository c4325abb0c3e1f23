"""From a request to validated settings: the preset first, then the method's presets, then the user's layers."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedshift.common.config.catalogue import entry
from fedshift.common.config.continuation import continuing
from fedshift.common.config.limits import refuse_excess
from fedshift.common.config.options import MethodOptions, dashed
from fedshift.common.config.presets import preset_values
from fedshift.common.config.request import Request
from fedshift.common.config.settings import (
    OPERATIONAL,
    Settings,
    common_keys,
    is_pretrained,
    keys_of,
)
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError, suggest
from fedshift.common.method import Method, Setup
from fedshift.common.models.backbone import Backbone, build_backbone
from fedshift.common.models.pretrained import Architecture, fitting_size
from fedshift.common.roster import Roster
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import RESERVED

FindMethod = Callable[[str | None], type[Method]]


@dataclass(frozen=True)
class Config:
    """A method with all its settings."""

    method: type[Method]
    settings: Settings
    options: MethodOptions

    def as_table(self) -> dict[str, Any]:
        """What config.toml holds. The method's own settings have a table of their own, so names cannot clash."""
        common, own = (
            part.model_dump(mode="json", by_alias=True, exclude_none=True) for part in (self.settings, self.options)
        )
        wanted = common_keys(self.method.scenario)
        return {key: value for key, value in common.items() if key in wanted and value != []} | {"options": own}

    def completed_by(self, roster: Roster) -> "Config":
        """Fill in what only the data can tell."""
        return replace(
            self, settings=self.settings.model_copy(update={"domains": roster.domains, "target": roster.target})
        )

    def build_backbone(self, saved: Architecture | None = None) -> Backbone:
        with seeded(self.settings.seed, "model"):
            backbone = build_backbone(self.settings, saved)
            backbone.generator_state = torch.get_rng_state()
        return backbone

    def build_model(self, backbone: Backbone, setup: Setup) -> nn.Module:
        """The untrained network, which is the same in every process."""
        with seeded(self.settings.seed, "model"):
            torch.set_rng_state(backbone.generator_state)
            return self.method().build_model(backbone.trunk, setup)

    def build(self, classes: tuple[str, ...], saved: Architecture | None = None) -> tuple[Setup, Backbone, nn.Module]:
        setup, backbone = Setup(self.settings, self.options, classes), self.build_backbone(saved)
        return setup, backbone, self.build_model(backbone, setup)


@dataclass(frozen=True)
class Job:
    config: Config
    out: Path
    resume: bool


def plan(request: Request, find_method: FindMethod) -> Job:
    config = resolve(request if request.resume else continuing(request), find_method)
    if request.resume:
        _refuse_changes(resolve(Request([request.layers[0], {"method": config.settings.method}]), find_method), config)
    else:
        refuse_excess(config.settings, config.options)
    name = f"{config.method.name}-{config.settings.dataset}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return Job(config, request.out or Path.cwd() / "runs" / name, request.resume)


def resolve(request: Request, find_method: FindMethod) -> Config:
    method = find_method(request.get("method"))
    deployed = request.get("engine") == "deployment"
    dataset = request.get("dataset") or ("folder" if request.get("data") or deployed else "demo")
    preset = request.get("preset") or "cpu"
    common = preset_values(method.scenario, preset, dataset, request.get("backbone"))
    if str(request.get("order")) == "2":
        if not entry(dataset).second_order:
            raise UserError(f"The dataset '{dataset}' has no second order. Give yours with --domains.")
        common["domains"] = entry(dataset).second_order
    if method.mixed_precision:
        common["precision"] = "auto"
    if deployed:
        common |= {"round-timeout": 3600, "quorum": 0.5} | ({"domains": ()} if method.scenario == "adaptation" else {})
    common |= {"method": method.name, "dataset": dataset, "preset": preset}
    own: dict[str, Any] = {}
    layers = [dict(method.presets.get(key, {})) for key in (preset, f"{preset}/{dataset}")]
    if is_pretrained(Request([common, *layers, *request.layers]).get("backbone")):
        layers.append(dict(method.presets.get("pretrained", {})))
    for layer in (*layers, *request.layers):
        if layer.keys() >= common.keys() and layer["preset"] != preset:
            raise UserError(f"The {preset} preset would have no effect: the config file sets all that it sets.")
        _sort_keys(layer, method, common, own)
    settings = _give_way(validate(Settings, common), request.layers)
    _check_together(settings, method)
    return Config(method, settings, validate(method.options, own))


def _give_way(settings: Settings, layers: list[dict[str, Any]]) -> Settings:
    """Fit the values that the user did not choose to those that the user did."""

    def chosen_in(key: str) -> int:
        return max((place for place, layer in enumerate(layers) if key in layer), default=-1)

    changes: dict[str, Any] = {}
    if settings.engine != "deployment" and chosen_in("clients") > chosen_in("clients-per-round"):
        changes["clients_per_round"] = min(settings.clients_per_round, settings.clients)
    if chosen_in("quorum") > chosen_in("allow-crashes"):
        changes["allow_crashes"] = True
    if chosen_in("image-size") < 0:
        changes["image_size"] = fitting_size(settings.backbone, settings.image_size)
    return settings.model_copy(update=changes)


def _sort_keys(layer: Mapping[str, Any], method: type[Method], common: dict[str, Any], own: dict[str, Any]) -> None:
    """Deal a layer's keys to the common settings and the method's own. A name that both have is the method's."""
    own_keys, shared_keys = keys_of(method.options), common_keys(method.scenario)
    table = {dashed(key): value for key, value in layer.get("options", {}).items()}
    for key, value in layer.items():
        if key in own_keys and key not in table:
            own[key] = value
        elif key in shared_keys:
            common[key] = value
        elif key in keys_of(Settings):
            raise UserError(f"'{key}' does not apply to {method.name}, which is an {method.scenario} method.")
        elif key != "options":
            raise UserError(f"Unknown setting '{key}' for {method.name}. {suggest(key, own_keys | shared_keys)}")
    for key, value in table.items():
        if key not in own_keys:
            hint = suggest(key, own_keys) if own_keys and key not in shared_keys else "Take it out of [options]."
            raise UserError(f"'{key}' is not one of {method.name}'s own options. {hint}")
        own[key] = value


def _check_together(settings: Settings, method: type[Method]) -> None:
    if settings.engine == "deployment":
        if settings.data:
            raise UserError("In a deployment each site names its own images. Leave out --data.")
    elif settings.dataset == "demo" and settings.data:
        raise UserError("The demo brings its own images. Leave out either --dataset demo or --data.")
    elif settings.dataset != "demo" and not settings.data:
        raise UserError(f"The dataset '{settings.dataset}' needs --data, a folder or an archive of its images.")
    if bool(settings.init_from) != bool(settings.earlier_domains):
        raise UserError("earlier-domains is read from the run in --init-from, and cannot be set by itself.")
    if len({name.casefold() for name in settings.domains}) < len(settings.domains):
        raise UserError(f"A domain is named twice in {', '.join(settings.domains)}.")
    if len(set(settings.classes)) < len(settings.classes):
        raise UserError(f"A class is named twice in {', '.join(settings.classes)}.")
    if settings.engine != "deployment" and settings.clients_per_round > settings.clients:
        raise UserError(f"clients-per-round={settings.clients_per_round} is more than clients={settings.clients}.")
    if taken := RESERVED & method.sends.keys():
        raise UserError(f"{method.name} declares a record '{min(taken)}', a name that fedshift uses itself. Rename it.")
    for sent in method.sends.values():
        if sent.per_image and not settings.allow_per_image:
            raise UserError(
                f"{method.name} sends values that describe single images out of a site: {sent.description}. "
                "To consent, use --set allow-per-image=true; a real site must also say so in its own configuration."
            )


def _refuse_changes(stored: Config, wanted: Config) -> None:
    def flat(config: Config) -> dict[str, Any]:
        table = config.as_table()
        own = {f"options.{key}": value for key, value in table.pop("options").items()}
        return {key: value for key, value in table.items() if key not in OPERATIONAL} | own

    before, now = flat(stored), flat(wanted)
    if (stored.settings.engine == "deployment") != (wanted.settings.engine == "deployment"):
        raise UserError("A simulation resumes with `fedshift run`, and a deployed run with `fedshift deploy run`.")
    changed = [f"{key} was {before.get(key)}, not {value}" for key, value in now.items() if before.get(key) != value]
    if changed:
        raise UserError(f"A run resumes with the settings that it began with: {'; '.join(changed)}.")
