"""From a request to validated settings: the preset first, then the method's presets, then the user's layers."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedshift.common.config.catalogue import OWN_DATA, entry
from fedshift.common.config.checks import check_config
from fedshift.common.config.config import Config, FindMethod
from fedshift.common.config.continuation import continuing
from fedshift.common.config.layers import choose_scenario, choose_variant, implied_by, preset_of, sort_keys
from fedshift.common.config.limits import refuse_excess
from fedshift.common.config.options import unset_values
from fedshift.common.config.own_images import leaves_the_backbone_open, suits_the_mixed_readout, suits_the_wide_readout
from fedshift.common.config.request import WRITTEN_BY, Request, is_stored
from fedshift.common.config.settings import DEFAULT_BACKBONE, Settings, is_pretrained
from fedshift.common.config.stored import resumed_config
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError
from fedshift.common.method import Method
from fedshift.common.models.pretrained import fitting_size
from fedshift.common.plugins.trusted_code import check_code
from fedshift.common.scenarios import Scenario
from fedshift.common.training.devices import fastest_precision, uses_a_gpu

_ADAMW_RATE = 1e-3
_CALIBRATION = 0.2
_ADAPTED_BLOCKS = 2
AreTiny = Callable[[Config], bool]  # whether the images are too small to gain from a pretrained backbone


@dataclass(frozen=True)
class Job:
    config: Config
    out: Path
    resume: bool


def plan(request: Request, find_method: FindMethod, are_tiny: AreTiny | None = None) -> Job:
    if request.resume:
        config = resumed_config(request, find_method)
    else:
        config = resolve(continuing(request), find_method, are_tiny)
        refuse_excess(config.settings, config.options)
    name = f"{config.method.name}-{config.settings.dataset}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return Job(config, request.out or Path.cwd() / "runs" / name, request.resume)


def resolve(request: Request, find_method: FindMethod, are_tiny: AreTiny | None = None) -> Config:
    check_code(request)
    config = _resolve(request, choose_variant(find_method(request.get("method")), request))
    if leaves_the_backbone_open(request, config) and not (are_tiny and _has_data(config.settings) and are_tiny(config)):
        config = _resolve(replace(request, layers=[{"backbone": DEFAULT_BACKBONE}, *request.layers]), config.method)
    check_config(config)
    return config


def _has_data(settings: Settings) -> bool:
    return bool(settings.data) != settings.deployed


def _resolve(request: Request, method: type[Method]) -> Config:
    scenario = choose_scenario(method, request)
    deployed = request.get("engine") == "deployment"
    dataset = request.get("dataset") or (OWN_DATA if request.get("data") or deployed else "demo")
    preset = request.get("preset") or "cpu"
    common = scenario.defaults(preset, dataset, request.get)
    if is_of_a_paper := entry(dataset).is_of_a_paper:
        common["join-copies"] = False  # A benchmark is split as its papers split it.
    if method.mixed_precision:
        common.setdefault("precision", "auto")
    if deployed:
        common |= {"round-timeout": 3600, "quorum": 0.5, "secure-aggregation": "auto", "min-group": 3}
    common |= {"method": method.name, "dataset": dataset, "preset": preset}

    layers = [
        preset_of(method, key, scenario) for key in (preset, f"{preset}/{dataset if is_of_a_paper else OWN_DATA}")
    ]
    if is_pretrained(Request([common, *layers, *request.layers]).get("backbone")):
        layers.append(preset_of(method, "pretrained", scenario))
    private = {} if request.get("epsilon") is None else preset_of(method, "private", scenario)
    layers.append(private)
    if str(request.get("lora-rank") or 0) != "0":
        layers.append(_for_adapters(Request([common, *layers]), scenario, private))
    so_far = Request([common, *layers, *request.layers])
    if scenario.on_wide_features and suits_the_wide_readout(request, so_far):
        layers.append({**scenario.on_wide_features, **preset_of(method, "wide", scenario)})
    elif suits_the_mixed_readout(so_far, method):
        layers.append({"readout": "mixed", "image-size": 224} | preset_of(method, "mixed", scenario))
    preset_keys = set(common)
    if any(layer.keys() >= preset_keys and layer["preset"] != preset for layer in request.layers):
        raise UserError(f"The {preset} preset would have no effect: the config file sets all that it sets.")
    own: dict[str, Any] = {}
    for layer in (*layers, _left_unset(request, scenario), *request.layers):
        more_common, more_own = sort_keys(layer, method, scenario)
        common |= more_common
        own |= more_own

    settings = validate(Settings, scenario.switched_off | common | {"scenario": scenario.name})
    settings = scenario.settle(_give_way(settings, request.chosen_in, layers), request.chosen_in)
    if settings.precision == "auto":
        settings = settings.model_copy(update={"precision": _settled_precision(settings, request)})
    return Config(method, settings, validate(method.options, own))


def _for_adapters(presets: Request, scenario: Scenario, private: dict[str, Any]) -> dict[str, Any]:
    """Adapters need blocks to sit in, and begin at zero, so they take the full rate, unless noise calls for less."""
    scales = [key for key in ("backbone-lr-scale", "target-backbone-lr-scale") if key in scenario.keys]
    rates = {key: private.get(key, 1.0) for key in scales}
    return rates | ({"trainable-blocks": _ADAPTED_BLOCKS} if presets.get("trainable-blocks") == 0 else {})


def _left_unset(request: Request, scenario: Scenario) -> dict[str, Any]:
    """A run that repeats or continues a stored one leaves unset what that did. Only its domains are found anew."""
    if not any(map(is_stored, request.layers)):
        return {}
    unset = {key: value for key, value in unset_values(Settings).items() if key in scenario.keys - {"domains"}}
    return {WRITTEN_BY: "", **unset}


def _give_way(settings: Settings, chosen_in: Callable[[str], int], presets: list[dict[str, Any]]) -> Settings:
    """Fit the values that the user did not choose to those that the user did. `presets` are the method's."""
    settings = settings.model_copy(update=implied_by(settings, chosen_in))
    changes: dict[str, Any] = {}
    if chosen_in("image-size") < 0:
        changes["image_size"] = fitting_size(settings.backbone, settings.image_size)
    if settings.copy_size and chosen_in("copy-size") < 0:
        side = min(settings.copy_size, changes.get("image_size", settings.image_size))
        changes["copy_size"] = fitting_size(settings.backbone, side)
    if settings.cache_precision == "auto" and not settings.deployed:  # Each real site decides for itself.
        changes["cache_precision"] = fastest_precision(settings.device)
    if settings.sensitivity and not settings.calibration:
        changes["calibration"] = _CALIBRATION
    if settings.optimizer == "adamw":  # The presets' rates are for SGD, unless the method itself chose AdamW.
        suited = Request(presets if Request(presets).get("optimizer") == "adamw" else [])
        rates = [key for key in ("lr", "target-lr") if chosen_in(key) < 0 and suited.get(key) is None]
        changes |= {key.replace("-", "_"): _ADAMW_RATE for key in rates}
    return settings.model_copy(update=changes)


def _settled_precision(settings: Settings, request: Request) -> str:
    """A run that repeats or continues a stored one keeps what that chose, also on another machine."""
    if stored := [layer["precision"] for layer in request.layers if is_stored(layer) and "precision" in layer]:
        return stored[0]
    if settings.deployed or settings.ray_address:  # The clients' machines are not known here.
        return "auto"
    if settings.engine == "ray" and uses_a_gpu(settings.device):  # Ray decides which clients get it.
        return "auto"
    return fastest_precision(settings.device)
