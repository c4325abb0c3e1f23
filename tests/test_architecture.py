"""The rules of docs/explanation/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest
from flwr.serverapp.strategy import Strategy

from fedshift.common import method
from fedshift.common.scenarios import SCENARIOS
from fedshift.strategies import find_method, method_references
from tests.support.helpers import ROOT

MIGRATIONS = ROOT / "common/storage/migrations.py"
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
    assert used
    assert used <= MAY_IMPORT[folder]


PACKAGES = sorted(
    str(path.parent.relative_to(ROOT))
    for folder in (*MAY_IMPORT, "fedshift")
    for path in (ROOT / folder).rglob("__init__.py")
    if path.parent != ROOT / "fedshift"
)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_its_docstring_allows(package):
    docstring = ast.get_docstring(ast.parse((ROOT / package / "__init__.py").read_text()))
    listed = re.findall(r"[\w.]*\w", docstring.partition("May import:")[2])
    assert listed
    allowed = tuple(f"fedshift.{name}." for name in (package.removeprefix("fedshift/").replace("/", "."), *listed))
    used = {f"{module}.{name}." for path in (ROOT / package).glob("*.py") for module, name in our_imports(path)}
    assert {name for name in used if not name.startswith(allowed)} == set()


def test_built_in_methods_use_only_the_public_interface():
    imports = {
        pair
        for path in ROOT.glob("strategies/**/*.py")
        if path != ROOT / "strategies/__init__.py"
        for pair in our_imports(path)
    }
    common = {pair for pair in imports if not pair[0].startswith("fedshift.strategies")}
    assert common
    assert common <= {("fedshift.common.method", name) for name in method.__all__}


def test_nothing_outside_strategies_names_a_method():
    names = re.compile(rf"\b({'|'.join(method_references())})\b", re.IGNORECASE)
    for folder in ("common", "datasets", "server_app", "client_app", "fedshift"):
        files = [path for path in (ROOT / folder).rglob("*.py") if path != MIGRATIONS]
        assert [path for path in files if names.search(path.read_text())] == []


def source_files():
    return [path for folder in (*MAY_IMPORT, "fedshift") for path in (ROOT / folder).rglob("*.py")]


VERSION_NUMBER = r'(fedshift|release|version|##) 0\.\d|"0\.\d\.\d'
OLD_RELEASE = re.compile(rf"{VERSION_NUMBER}|(first|earlier|old|older|last) (release|fedshift|rules)", re.IGNORECASE)


def test_only_the_migrations_know_of_earlier_releases():
    knowing = {path for path in source_files() if OLD_RELEASE.search(path.read_text())}
    assert knowing == {MIGRATIONS, ROOT / "common/version.py"}


def test_only_the_changelog_speaks_of_earlier_releases():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
    speaking = {page.name for page in pages if OLD_RELEASE.search(page.read_text())}
    assert speaking == {"CHANGELOG.md"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def scenario_tests(source):
    """The lines that compare something with a scenario's name, or guess the scenario from what only one has."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
            names_one = any(repr(name) in side for name in (*SCENARIOS, "steps") for side in sides)
            guesses = "None" in sides and any(side.endswith((".target", ".hold_out")) for side in sides)
            if names_one or guesses or any(side.endswith(".scenario") for side in sides):
                yield node.lineno
        elif (isinstance(node, ast.Attribute) and node.attr == "has_tasks") or (
            isinstance(node, ast.If | ast.IfExp) and re.fullmatch(r"[\w. ]+\.(target|hold_out)", ast.unparse(node.test))
        ):
            yield node.lineno


def test_only_a_scenarios_own_modules_branch_on_it():
    branches = ['x = a if s.scenario == "adaptation" else b', "if settings.target is None: pass", "if s.target: pass"]
    branches.append("x = scenario.has_tasks")
    assert all(list(scenario_tests(line)) for line in branches)
    others = [path for path in source_files() if path.parent.name != "scenarios"]
    assert [(path, line) for path in others for line in scenario_tests(path.read_text())] == []


@pytest.mark.parametrize("folder", ["common", "datasets", "server_app"])
def test_each_scenario_has_a_module_on_each_side(folder):
    assert all((ROOT / folder / "scenarios" / f"{name.replace('-', '_')}.py").exists() for name in SCENARIOS)


def test_no_method_knows_the_engine_or_takes_whole_replies():
    forbidden = re.compile(r"\.engine\b|\.deployed\b|def (aggregate|aggregate_train|expected)\(")
    assert [path for path in (ROOT / "strategies").rglob("*.py") if forbidden.search(path.read_text())] == []


PUBLIC_IN_FLOWER = re.compile(r"flwr\.((app|clientapp|serverapp|serverapp\.strategy)\.\w+|common\.log)")


def private_imports():
    imports = [(path, module) for path in source_files() for module in imported_modules(path)]
    return [
        (path, name)
        for path, name in imports
        if name.startswith(("flwr.", "ray._")) and not PUBLIC_IN_FLOWER.fullmatch(name)
    ]


def test_internals_of_flower_and_ray_are_imported_in_one_place():
    assert {path.parent for path, _ in private_imports()} == {ROOT / "common/flower"}


def test_the_list_of_flowers_private_names_does_not_grow():
    """Each may break with any release of Flower. Take out those that go, and think before adding one."""
    listed = (ROOT / "tests/common/flower/private_names.txt").read_text().split()
    assert sorted({name for _, name in private_imports() if name.startswith("flwr")}) == listed


@pytest.mark.runs
def test_predicting_imports_no_flower(run, digits):
    script = "import sys, fedshift; fedshift.load(sys.argv[1]).predict([sys.argv[2]]); print('flwr' in sys.modules)"
    words = [sys.executable, "-c", script, run("reffil").folder, digits / "plain/0"]
    assert subprocess.check_output(words, text=True) == "False\n"


def test_a_server_half_is_a_flower_strategy():
    assert issubclass(method.Server, Strategy)


def test_no_test_imports_another_or_a_benchmark():
    benchmarks = {"benchmarks", *(path.stem for path in (ROOT / "benchmarks").glob("*.py"))}
    modules = {module for path in (ROOT / "tests").rglob("*.py") for module in imported_modules(path)}
    assert [module for module in modules if module.split(".")[0] in benchmarks or re.search(r"\btest_", module)] == []


def test_the_table_of_methods_is_complete():
    rows = {
        line.split("`")[1]: line
        for line in (ROOT / "docs/reference/methods.md").read_text().splitlines()[::-1]
        if line.startswith("| `")
    }
    for name in method_references():
        assert find_method(name).name == name
        assert all(f"`{record}`" in rows[name] for record in find_method(name).sends)
