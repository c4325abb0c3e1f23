"""Loading the settings that a run has stored or sent. No preset, default or limit has a say in them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedshift.common.config.checks import check_config
from fedshift.common.config.config import Config, FindMethod
from fedshift.common.config.layers import choose_scenario, choose_variant, implied_by, sort_keys
from fedshift.common.config.options import Role, unset_values
from fedshift.common.config.request import CONFIG_FILE, WRITTEN_BY, Request, read_run_config
from fedshift.common.config.settings import Settings, keys_with
from fedshift.common.config.validation import validate
from fedshift.common.errors import UserError
from fedshift.common.plugins.trusted_code import check_code

_SETTLED_AT_THE_START = ("precision", "cache-precision")  # On resume, their `auto` means what it became then.


def load_config(table: Mapping[str, Any], find_method: FindMethod) -> Config:
    """The inverse of `Config.as_table`."""
    table = {WRITTEN_BY: "", **table}
    method = choose_variant(find_method(table.get("method")), Request([table]))
    scenario = choose_scenario(method, Request([table]))
    common, own = sort_keys(table, method, scenario)
    common = unset_values(Settings) | scenario.switched_off | common | {"scenario": scenario.name}
    if missing := sorted(scenario.keys - common.keys()):
        raise UserError(f"The run's settings lack '{missing[0]}'. Restore its {CONFIG_FILE}.")
    return Config(method, validate(Settings, common), validate(method.options, own))


def config_of_run(folder: Path, find_method: FindMethod) -> Config:
    table = read_run_config(folder)
    check_code(Request([table]))
    return load_config(table, find_method)


def resumed_config(request: Request, find_method: FindMethod) -> Config:
    """The request's first layer is the run's own. The others may repeat it, or change what may change on resume."""
    check_code(request)
    table = request.layers[0] | {"method": request.get("method")}  # An outside method may have moved.
    stored = load_config(table, find_method)
    wanted = stored.as_table()
    for layer in request.layers[1:]:
        common, own = sort_keys(layer, stored.method, stored.scenario)
        wanted |= {key: value for key, value in common.items() if value != "auto" or key not in _SETTLED_AT_THE_START}
        wanted["options"] |= own
    changed = load_config(wanted, find_method)
    settings = changed.settings.model_copy(update=implied_by(changed.settings, request.chosen_in))
    config = Config(changed.method, settings, changed.options)
    if stored.settings.deployed != settings.deployed:
        raise UserError("A simulation resumes with `fedshift run`, and a deployed run with `fedshift deploy run`.")
    refuse_changes(stored, config)
    check_config(config)
    return config


def refuse_changes(stored: Config, wanted: Config, among: set[str] | None = None) -> None:
    """Of all the settings that a resumed run must keep, or of those `among` these keys."""
    before = _lasting(stored)
    now = _lasting(wanted)
    keys = [key for key in now | before if among is None or key.removeprefix("options.") in among]
    changes = [
        f"{key} was {before.get(key, 'unset')}, not {now.get(key, 'unset')}"
        for key in keys
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise UserError(f"A run resumes with the settings that it began with: {'; '.join(changes)}.")


def _lasting(config: Config) -> dict[str, Any]:
    table = config.as_table()
    own = {f"options.{key}": value for key, value in table.pop("options").items()}
    return {key: value for key, value in table.items() if key not in keys_with(Role.RESUME)} | own
