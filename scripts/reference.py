"""Rebuild the tables of docs/settings.md from the settings' own fields.

Usage: python scripts/reference.py
"""

import re
from pathlib import Path

from pydantic.fields import FieldInfo

from fedshift.common.config.options import Group, Role, dashed, roles_of
from fedshift.common.config.settings import IN_EVERY_SCENARIO
from fedshift.common.scenarios import SCENARIOS

PAGE = Path(__file__).resolve().parent.parent / "docs/settings.md"


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "by preset"
    if field.default is None or field.default == ():
        return ""
    return f"`{field.default:g}`" if isinstance(field.default, float) else f"`{str(field.default).lower()}`"


def section(group: type[Group]) -> str:
    lines = [f"### {str(group.__doc__).removesuffix('.')}", ""]
    if scenarios := [name for name, scenario in SCENARIOS.items() if group in scenario.groups]:
        lines += [f"Scenario: {', '.join(scenarios)}.", ""]
    lines += ["| Key | Default | Meaning | Notes |", "|---|---|---|---|"]
    for name, field in group.model_fields.items():
        roles = "; ".join(role for role in roles_of(group)[dashed(name)] if role != Role.SAME_ROW)
        lines.append(f"| `{dashed(name)}` | {default_of(field)} | {field.description} | {roles} |")
    return "\n".join(lines)


def rebuilt(page: str) -> str:
    groups = dict.fromkeys([*IN_EVERY_SCENARIO, *(group for each in SCENARIOS.values() for group in each.groups)])
    tables = "\n\n".join(map(section, groups))
    return re.sub(r"(?s)(?<=<!-- settings -->\n).*?(?=<!-- end -->)", lambda _: f"{tables}\n", page)


if __name__ == "__main__":
    PAGE.write_text(rebuilt(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
