"""The rules of docs/architecture.md."""

import ast
import re

import pytest
from helpers import ROOT

from fedshift.common import method
from fedshift.strategies import find_method, method_references

MAY_IMPORT = {
    "common": {"common"},
    "datasets": {"common", "datasets"},
    "strategies": {"common", "strategies"},
    "server_app": {"common", "strategies", "server_app"},
    "client_app": {"common", "datasets", "strategies", "client_app"},
}


def our_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fedshift"):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name.startswith("fedshift"))


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folders_import_only_what_they_may(folder):
    used = {module.split(".")[1] for path in (ROOT / folder).rglob("*.py") for module, _ in our_imports(path)}
    assert used and used <= MAY_IMPORT[folder]


def test_built_in_methods_use_only_the_public_interface():
    imports = {pair for path in ROOT.glob("strategies/*/*.py") for pair in our_imports(path)}
    common = {pair for pair in imports if not pair[0].startswith("fedshift.strategies")}
    assert common and common <= {("fedshift.common.method", name) for name in method.__all__}


def test_nothing_outside_strategies_names_a_method():
    names = re.compile(rf"\b({'|'.join(method_references())})\b", re.IGNORECASE)
    for folder in ("common", "datasets", "server_app", "client_app", "fedshift"):
        assert [path for path in (ROOT / folder).rglob("*.py") if names.search(path.read_text())] == []


def test_the_table_of_methods_is_complete():
    rows = {
        line.split("`")[1]: line
        for line in (ROOT / "docs/methods.md").read_text().splitlines()[::-1]
        if line.startswith("| `")
    }
    for name in method_references():
        assert find_method(name).name == name
        assert all(f"`{record}`" in rows[name] for record in find_method(name).sends)
