"""From a request to validated settings: the preset first, then the method's presets, then the user's layers."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedshift.common.config.continuation import continuing
from fedshift.common.config.layers import choose_scenario, preset_of, sort_keys
from fedshift.common.config.limits import refuse_excess
from fedshift.common.config.options import MethodOptions, Role
from fedshift.common.config.request import Request, is_stored
from fedshift.common.config.settings import Settings, is_pretrained, keys_with
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError
from fedshift.common.method import Method, Setup
from fedshift.common.models.architecture import Architecture
from fedshift.common.models.backbone import Backbone, build_backbone
from fedshift.common.models.pretrained import fitting_size
from fedshift.common.models.trunk import MissingPartError
from fedshift.common.privacy.rules import check_privacy
from fedshift.common.roster import Roster
from fedshift.common.scenarios import Scenario, find_scenario
from fedshift.common.training.devices import fastest_precision, has_fast_bfloat16, uses_a_card
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import RESERVED

FindMethod = Callable[[str | None], type[Method]]

_ADAMW_RATE = 1e-3
_CALIBRATION = 0.2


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
        return {key: value for key, value in common.items() if key in wanted and value != []} | {"options": own}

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
                return self.method().build_model(backbone.trunk, setup)
            except MissingPartError as part:
                raise UserError(
                    f"{self.method.name} needs a backbone with {part}, but {self.settings.backbone} gives only "
                    "features. Choose another backbone or method; docs/guides/backbones.md says which go together."
                ) from None

    def build(self, classes: tuple[str, ...], saved: Architecture | None = None) -> tuple[Setup, Backbone, nn.Module]:
        setup = self.setup(classes)
        backbone = self.build_backbone(saved)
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
    scenario = choose_scenario(method, request)
    deployed = request.get("engine") == "deployment"
    dataset = request.get("dataset") or ("folder" if request.get("data") or deployed else "demo")
    preset = request.get("preset") or "cpu"
    common = scenario.defaults(preset, dataset, request.get)
    if method.mixed_precision:
        common.setdefault("precision", "auto")
    if deployed:
        common |= {"round-timeout": 3600, "quorum": 0.5}
    common |= {"method": method.name, "dataset": dataset, "preset": preset}

    layers = [preset_of(method, key, scenario) for key in (preset, f"{preset}/{dataset}")]
    if is_pretrained(Request([common, *layers, *request.layers]).get("backbone")):
        layers.append(preset_of(method, "pretrained", scenario))
    if request.get("epsilon") is not None:
        layers.append(preset_of(method, "private", scenario))
    own: dict[str, Any] = {}
    for layer in (*layers, *request.layers):
        if layer.keys() >= common.keys() and layer["preset"] != preset:
            raise UserError(f"The {preset} preset would have no effect: the config file sets all that it sets.")
        more_common, more_own = sort_keys(layer, method, scenario)
        common |= more_common
        own |= more_own

    def chosen_in(key: str) -> int:
        return max((place for place, layer in enumerate(request.layers) if key in layer), default=-1)

    settings = validate(Settings, common | {"scenario": scenario.name})
    settings = scenario.settle(_give_way(settings, chosen_in, layers), chosen_in)
    if settings.precision == "auto":
        settings = settings.model_copy(update={"precision": _settled_precision(settings, request)})
    _check_together(settings, method)
    check_privacy(settings, method)
    return Config(method, settings, validate(method.options, own))


def _give_way(settings: Settings, chosen_in: Callable[[str], int], presets: list[dict[str, Any]]) -> Settings:
    """Fit the values that the user did not choose to those that the user did. `presets` are the method's."""
    changes: dict[str, Any] = {}
    if chosen_in("quorum") > chosen_in("allow-crashes"):
        changes["allow_crashes"] = True
    if settings.ray_address and settings.engine == "processes":
        changes["engine"] = "ray"
    if chosen_in("image-size") < 0:
        changes["image_size"] = fitting_size(settings.backbone, settings.image_size)
    if not is_pretrained(settings.backbone):
        changes["cache_precision"] = "plain"
    elif settings.cache_precision == "auto" and not settings.deployed:  # Each real site decides for itself.
        changes["cache_precision"] = "bf16" if has_fast_bfloat16(torch.device("cpu")) else "fp32"
    if settings.sensitivity and not settings.calibration:
        changes["calibration"] = _CALIBRATION
    if settings.optimizer == "adamw":  # The presets' rates are for SGD, unless the method itself chose AdamW.
        suited = Request(presets if Request(presets).get("optimizer") == "adamw" else [])
        rates = [key for key in ("lr", "target-lr") if chosen_in(key) < 0 and suited.get(key) is None]
        changes |= {key.replace("-", "_"): _ADAMW_RATE for key in rates}
    return settings.model_copy(update=changes)


def _settled_precision(settings: Settings, request: Request) -> str:
    """A run stores what it chose, so that it goes on alike on another machine."""
    if stored := [layer["precision"] for layer in request.layers if is_stored(layer) and "precision" in layer]:
        return stored[0]
    if settings.deployed or settings.ray_address:  # The clients' machines are not known here.
        return "auto"
    if settings.engine == "ray" and uses_a_card(settings.device):  # Under `flwr run`, clients may not be given it.
        return "auto"
    return fastest_precision(settings.device)


def _check_together(settings: Settings, method: type[Method]) -> None:
    if settings.deployed:
        if settings.data:
            raise UserError("In a deployment each site names its own images. Leave out --data.")
    elif settings.dataset == "demo" and settings.data:
        raise UserError("The demo brings its own images. Leave out either --dataset demo or --data.")
    elif settings.dataset != "demo" and not settings.data:
        raise UserError(f"The dataset '{settings.dataset}' needs --data, a folder or an archive of its images.")
    if settings.fold > (settings.folds or 1):
        raise UserError(f"fold={settings.fold} needs folds={settings.fold} or more.")
    if len({name.casefold() for name in settings.domains}) < len(settings.domains):
        raise UserError(f"A domain is named twice in {', '.join(settings.domains)}.")
    if len(set(settings.classes)) < len(settings.classes):
        raise UserError(f"A class is named twice in {', '.join(settings.classes)}.")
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
        return {key: value for key, value in table.items() if key not in keys_with(Role.RESUME)} | own

    before = flat(stored)
    now = flat(wanted)
    if stored.settings.deployed != wanted.settings.deployed:
        raise UserError("A simulation resumes with `fedshift run`, and a deployed run with `fedshift deploy run`.")
    changed = [f"{key} was {before.get(key)}, not {value}" for key, value in now.items() if before.get(key) != value]
    if changed:
        raise UserError(f"A run resumes with the settings that it began with: {'; '.join(changed)}.")
