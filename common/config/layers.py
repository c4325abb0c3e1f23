"""Which scenario a request is for, and whose each key of a layer of settings is."""

from collections.abc import Callable, Mapping
from typing import Any

from fedshift.common.config.catalogue import OWN_DATA, entry
from fedshift.common.config.options import dashed, keys_of, split_names, unset_values, values_before
from fedshift.common.config.request import WRITTEN_BY, Request, is_stored
from fedshift.common.config.settings import Settings, is_pretrained
from fedshift.common.errors import UserError, suggest
from fedshift.common.method import Method
from fedshift.common.scenarios import SCENARIOS, Scenario, find_scenario, scenarios_of

_NO_SETTINGS = ("options", WRITTEN_BY)  # the other keys of a config file


def choose_variant(method: type[Method], request: Request) -> type[Method]:
    """The method itself, or the one that runs in its place when there is an epsilon."""
    common = Request([_without_own(layer, method) for layer in request.layers])
    if method.private is None or common.get("epsilon") is None:
        return method
    if method.private.name != method.name:
        raise UserError(f"The private variant of {method.name} must have that name too, not {method.private.name}.")
    return method.private


def choose_scenario(method: type[Method], request: Request) -> Scenario:
    common = Request([_without_own(layer, method) for layer in request.layers])
    supported = scenarios_of(method.scenario)
    implied = [name for name in supported if any(map(common.get, SCENARIOS[name].implied_by))]
    scenario = find_scenario(common.get("scenario") or (implied or _for_masks(method, common) or supported)[0])
    if scenario.name not in supported:
        raise UserError(
            f"{method.name} does not run in the {scenario.name} scenario, only in {' or '.join(supported)}."
        )
    return scenario


def _for_masks(method: type[Method], request: Request) -> list[str]:
    """A closed-form head is the same in whatever order the domains come. In one task, all its sums can be masked."""
    is_of_a_paper = entry(request.get("dataset") or OWN_DATA).is_of_a_paper
    wants_masks = str(request.get("secure-aggregation")).lower() != "false" and not is_of_a_paper
    has_enough_sites = request.get("engine") == "deployment" and len(split_names(request.get("sites") or ())) >= 3
    if not (method.server.closed_form and wants_masks and has_enough_sites):
        return []
    chosen = {key for layer in request.layers for key in layer}
    scenarios = [SCENARIOS[name] for name in scenarios_of(method.scenario)]
    return [each.name for each in scenarios if each.trains_all_at_once and chosen <= each.keys]


def preset_of(method: type[Method], name: str, scenario: Scenario) -> dict[str, Any]:
    """A method's preset may hold settings of the other scenarios that it runs in."""
    elsewhere = set().union(*(SCENARIOS[other].keys for other in scenarios_of(method.scenario)))
    unwanted = elsewhere - scenario.keys - keys_of(method.options)
    return {key: value for key, value in method.presets.get(name, {}).items() if key not in unwanted}


def sort_keys(
    layer: Mapping[str, Any], method: type[Method], scenario: Scenario
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A layer's common settings, and the method's own."""
    own_keys = keys_of(method.options)
    common = _without_own(layer, method)
    for key in common:
        if key not in keys_of(Settings):
            raise UserError(f"Unknown setting '{key}' for {method.name}. {suggest(key, own_keys | scenario.keys)}")
        if key not in scenario.keys:
            raise UserError(f"'{key}' does not apply to {method.name} in the {scenario.name} scenario.")
    for key in _table(layer):
        if key not in own_keys:
            hint = suggest(key, own_keys) if own_keys and key not in scenario.keys else "Take it out of [options]."
            raise UserError(f"'{key}' is not one of {method.name}'s own options. {hint}")
    own = _absent_options(method) if is_stored(layer) else {}
    own |= {key: value for key, value in layer.items() if key not in common and key not in _NO_SETTINGS}
    return common, own | _table(layer)


def implied_by(settings: Settings, chosen_in: Callable[[str], int]) -> dict[str, Any]:
    """The fields that follow from others, in a new run and in a resumed one."""
    implied: dict[str, Any] = {}
    if chosen_in("quorum") > chosen_in("allow-crashes"):
        implied["allow_crashes"] = True
    if settings.ray_address and settings.engine == "processes":
        implied["engine"] = "ray"
    if not is_pretrained(settings.backbone):
        implied["cache_precision"] = "plain"
    return implied


def _absent_options(method: type[Method]) -> dict[str, Any]:
    """What it means that a stored config lacks one of these."""
    unset = {key: None for key, value in unset_values(method.options).items() if value is None}
    return unset | values_before(method.options)


def _without_own(layer: Mapping[str, Any], method: type[Method]) -> dict[str, Any]:
    """A name that both have is the method's, unless the layer has the method's own in its table.

    A stored run has all the method's own in its table, but for those that were left unset.
    """
    own_keys = keys_of(method.options) - _table(layer).keys()
    if is_stored(layer):
        own_keys -= keys_of(Settings)
    return {key: value for key, value in layer.items() if key not in own_keys and key not in _NO_SETTINGS}


def _table(layer: Mapping[str, Any]) -> dict[str, Any]:
    return {dashed(key): value for key, value in layer.get("options", {}).items()}
