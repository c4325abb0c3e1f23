"""Rebuild the generated parts of docs/reference/ from the code.

Usage: python scripts/reference.py
"""

import ast
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic.fields import FieldInfo

import fedshift
from fedshift.cli import app
from fedshift.common import method
from fedshift.common.config.options import Role, SettingGroup, dashed, roles_of
from fedshift.common.config.settings import IN_EVERY_SCENARIO
from fedshift.common.scenarios import SCENARIOS
from fedshift.testing import check_method

DOCS = Path(__file__).resolve().parent.parent / "docs"
REFERENCE = DOCS / "reference"


def row(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def with_paths(description: str) -> str:
    """A setting's description links to a page by its name alone."""

    def path_of(link: re.Match[str]) -> str:
        (page,) = DOCS.rglob(link[0])
        return os.path.relpath(page, REFERENCE)

    return re.sub(r"(?<=\]\()[\w-]+\.md", path_of, description)


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "by preset"
    if field.default is None or field.default == ():
        return ""
    return f"`{field.default:g}`" if isinstance(field.default, float) else f"`{str(field.default).lower()}`"


def group_section(group: type[SettingGroup]) -> str:
    lines = [f"### {str(group.__doc__).removesuffix('.')}", ""]
    if scenarios := [name for name, scenario in SCENARIOS.items() if group in scenario.groups]:
        lines += [f"Scenario: {', '.join(scenarios)}.", ""]
    lines += ["| Key | Default | Meaning | Notes |", "|---|---|---|---|"]
    for name, field in group.model_fields.items():
        roles = "; ".join(role for role in roles_of(group)[dashed(name)] if role != Role.SAME_ROW)
        lines.append(row(f"`{dashed(name)}`", default_of(field), with_paths(str(field.description)), roles))
    return "\n".join(lines)


def settings() -> Iterator[str]:
    of_scenarios = [group for scenario in SCENARIOS.values() for group in scenario.groups]
    return map(group_section, dict.fromkeys([*IN_EVERY_SCENARIO, *of_scenarios]))


def command_sections(command: Any, words: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for name, below in command.commands.items():
            yield from () if below.hidden else command_sections(below, f"{words} {name}")
        return
    lines = [f"## {words}", "", command.help, "", "| Argument | Meaning |", "|---|---|"]
    for parameter in (each for each in command.params if not each.hidden):
        flag = parameter.opts[0] if parameter.opts[0].startswith("--") else ""
        spelt = " ".join(filter(None, [flag, (parameter.metavar or "").replace("|", "/")]))
        needed = " Required." if flag and parameter.required else ""
        meaning = (parameter.help or "").replace("<", "&lt;")
        lines.append(row(f"`{spelt}`", f"{meaning}{needed}"))
    yield "\n".join(lines)


def command_line() -> Iterator[str]:
    return command_sections(typer.main.get_command(app), "fedshift")


def described(name: str, thing: Any) -> str:
    parameters = inspect.signature(thing).parameters.values() if inspect.isfunction(thing) else None
    if parameters is not None:
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        return f"## {name}\n\n`{name}{inspect.Signature(bare)}`\n\n{inspect.getdoc(thing)}"
    return f"## {name}\n\n{inspect.getdoc(thing)}"


def python_interface() -> Iterator[str]:
    for name in sorted(fedshift.__all__, key=lambda name: name[0].isupper()):
        yield described(f"fedshift.{name}", getattr(fedshift, name))
        members = vars(fedshift.Run).items() if name == "Run" else ()
        yield from (described(f"Run.{key}", member) for key, member in members if not key.startswith("_"))
    yield described("fedshift.testing.check_method", check_method)


def signature(function: Any) -> str:
    """With the annotations as they are written."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(node, ast.FunctionDef)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"def {node.name}({ast.unparse(node.args)}){returns}"


def declaration(thing: Any) -> str:
    """A class with its public fields and methods, or a function."""
    if inspect.isfunction(inspect.unwrap(thing)):
        return signature(thing)
    (node,) = ast.parse(inspect.getsource(thing)).body
    assert isinstance(node, ast.ClassDef)
    bases = [name for base in node.bases if not (name := ast.unparse(base).partition("[")[0]).startswith("Generic")]
    lines = [f"class {node.name}" + (f"({', '.join(bases)})" if bases else "")]
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"):
            lines.append(f"    {ast.unparse(member)}")
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            found = inspect.getattr_static(thing, member.name)
            lines.append(f"    {signature(getattr(found, 'fget', None) or getattr(thing, member.name))}")
    return "\n".join(lines)


def method_interface() -> Iterator[str]:
    for name in sorted(method.__all__, key=lambda name: (name[0].islower(), name)):
        if getattr(thing := getattr(method, name), "__module__", "").startswith("fedshift"):
            summary = (thing.__doc__ or "").strip().partition("\n")[0]
            described = "" if summary.startswith(f"{name}(") or not summary else f"{summary}\n\n"
            yield f"## {name}\n\n{described}```python\n{declaration(thing)}\n```"


PAGES: dict[Path, Callable[[], Iterator[str]]] = {
    REFERENCE / "settings.md": settings,
    REFERENCE / "command-line.md": command_line,
    REFERENCE / "python-interface.md": python_interface,
    REFERENCE / "method-interface.md": method_interface,
}


def rebuilt(page: Path) -> str:
    before, _, rest = page.read_text(encoding="utf-8").partition("<!-- generated -->\n")
    sections = "\n\n".join(PAGES[page]())
    return f"{before}<!-- generated -->\n{sections}\n{rest[rest.index('<!-- end -->') :]}"


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rebuilt(page), encoding="utf-8")
