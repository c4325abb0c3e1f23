"""The scenarios' settings, presets and figures. Only these modules, and their like on each side, know which one runs.

May import: common.
"""

from fedshift.common.errors import UserError, suggest
from fedshift.common.scenarios.adaptation import Adaptation
from fedshift.common.scenarios.base import Scenario
from fedshift.common.scenarios.cross_silo import CrossSilo
from fedshift.common.scenarios.incremental import Incremental

SCENARIOS: dict[str, Scenario] = {each.name: each for each in (Incremental(), Adaptation(), CrossSilo())}


def find_scenario(name: object) -> Scenario:
    if not isinstance(name, str) or name not in SCENARIOS:
        raise UserError(f"Unknown scenario '{name}'. {suggest(str(name), SCENARIOS)}")
    return SCENARIOS[name]


def scenarios_of(default: str) -> list[str]:
    """Where a method with this default scenario can run."""
    family = find_scenario(default).family
    return [default, *(name for name, each in SCENARIOS.items() if each.family == family and name != default)]
