"""Installed copies, used from outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fedshift.common.version import VERSION
from tests.support.flower_apps import call, install
from tests.support.helpers import ROOT, copy_checkout
from tests.support.programs import need_git


@pytest.mark.system
@pytest.mark.parametrize(("kind", "engine", "method"), [("wheel", "processes", "reffil"), ("git", "inline", "fdac")])
def test_an_installed_copy_runs_the_demo_beside_hugging_face_datasets(tmp_path, kind, engine, method):
    source = copy_checkout(tmp_path / "source")
    if kind == "wheel":  # built from the sdist, which is thereby tested too
        call(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (package,) = (source / "dist").glob("*.whl")
    else:
        need_git()
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            call("git", *arguments, cwd=source)
        package = f"git+{source.as_uri()}"

    python, packages = install(package, tmp_path / "env")
    shutil.rmtree(source)
    assert sorted(path.name.split("-")[0] for path in packages.iterdir()) == ["borrowed.pth", "fedshift", "fedshift"]

    code = "import datasets, fedshift.datasets.catalogue.demo as d; print(datasets.load_dataset.__name__, d.__file__)"
    name, ours = call(python, "-c", code, cwd=tmp_path).split(maxsplit=1)
    assert name == "load_dataset"
    assert Path(ours).is_relative_to(packages)
    call(
        python.with_name("fedshift"),
        "run",
        "--method",
        method,
        "--engine",
        engine,
        "--set",
        "rounds=1",
        "--out",
        "run",
        cwd=tmp_path,
    )
    assert json.loads((tmp_path / "run" / "results.json").read_text())["status"] == "completed"


def test_looking_up_flowers_components_imports_nothing_of_ours():
    """Flower does that in one thread while another imports them."""
    components = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["components"]
    script = (
        "import sys; from flwr.supercore.object_ref import validate\n"
        "print([validate(name, project_dir=sys.argv[1])[0] for name in sys.argv[2:]], 'fedshift' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-P", "-c", script, ROOT, *components.values()], text=True)
    assert printed.strip() == "[True, True] False"


def test_the_version_and_the_images_packages_agree_with_the_project():
    """The image installs fedshift without looking at its dependencies."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == VERSION
    assert f"\nversion: {VERSION}\n" in (ROOT / "CITATION.cff").read_text()
    pins = dict(
        re.findall(
            r"([\w-]+)==([\w.]+)", (ROOT / "docker/requirements.txt").read_text() + (ROOT / "Dockerfile").read_text()
        )
    )
    for needed in map(
        Requirement,
        [
            *project["dependencies"],
            *project["optional-dependencies"]["data"],
            *project["optional-dependencies"]["dicom"],
        ],
    ):
        assert pins[needed.name] in needed.specifier
