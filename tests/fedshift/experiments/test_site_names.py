"""Sites under the names that people give them."""

import shlex
import shutil

import pytest

import fedshift
from tests.support.helpers import Finished, set_flags
from tests.support.inputs import cli

NAMES = ["Boston, MA", "Национальный медицинский исследовательский центр", "北京大学第三医院" * 4]


@pytest.fixture
def named(own_digits):
    for old, new in zip(("plain", "slanted", "tinted"), NAMES, strict=True):
        (own_digits / old).rename(own_digits / new)
    return own_digits


def test_each_keeps_its_own_weights(run, named):
    folder = run("fedbn", {"data": str(named), "rounds": 1}).folder
    for name in NAMES:
        assert len(fedshift.load(folder, site=name).predict(named / name)) == 24


@pytest.mark.runs
def test_they_can_be_compared(named, tmp_path):
    shutil.rmtree(named / NAMES[2])
    settings = set_flags({"backbone-width": 4, "image-size": 16, "threads": 1})
    words = ["compare", "--data", named, "--folds", 2, "--stop-after", 1, "--out", tmp_path / "out", *settings]
    assert cli(*words).exit_code == 0


def test_the_command_that_withdraw_prints_works(run, named, tmp_path):
    folder = run("fedavg", {"data": str(named), "rounds": 1, "engine": "inline"}).folder
    printed = cli("withdraw", folder, "--domain", NAMES[1], "--out", tmp_path / "new").stderr.splitlines()[-1]
    assert cli(*shlex.split(printed)[1:]).exit_code == 0
    assert Finished(tmp_path / "new").results["domains"] == [NAMES[0], NAMES[2]]
