import json
import shutil
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.deploy.site.site_bundle import SiteBundle
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method
from tests.support.helpers import Finished

RELEASES = ("0.1.0", "0.2.0")
SITES = ("north", "south", "west")
MADE_IN = "/tmp/study"


@dataclass
class Study:
    """A copy of all that one release has stored."""

    version: str
    folder: Path

    def __truediv__(self, name):
        return self.folder / name

    @property
    def predictions(self):
        """What the release said of `images`, by model."""
        return json.loads((self / "predictions.json").read_text())

    @property
    def images(self):
        return sorted((self / "images").rglob("*.png"))[::8]

    def site(self, name):
        return SiteBundle.read(self / "federation/sites" / name, self / "images" / name, self / "state" / name)

    def carry_out(self, name, resume, policy=None, **values):
        """The sites of a deployed run have their stored bundles and state, and `policy` overrides their site.toml."""
        job = plan(gather(None, values, self / name, resume), find_method)
        nodes = {2: {}}
        if job.config.settings.deployed:
            configs = [self.site(site).node.model_copy(update={"threads": 1, **(policy or {})}) for site in SITES]
            nodes = {number: config.as_config() for number, config in enumerate(configs, 2)}
        serve(InlineGrid(nodes), job, Observer())
        return Finished(self / name)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    @cache
    def unpack(version):
        folder = tmp_path_factory.mktemp(version)
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpack


@pytest.fixture
def study_of(unpacked, tmp_path):
    def copy(version):
        folder = shutil.copytree(unpacked(version), tmp_path / version)
        for file in folder.rglob("*.toml"):
            file.write_text(file.read_text().replace(MADE_IN, str(folder)))
        return Study(version, folder)

    return copy


@pytest.fixture(params=RELEASES)
def study(request, study_of):
    return study_of(request.param)


@pytest.fixture
def latest(study_of):
    return study_of(RELEASES[-1])
