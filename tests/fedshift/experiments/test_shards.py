"""Parts of a sweep, and its dry run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.experiments.sweep import Shard, read_sweep, run_sweep
from tests.support.helpers import ROOT, short_settings


@pytest.fixture
def file(own_digits, tmp_path):
    settings = short_settings("finetune", {"data": str(own_digits), "engine": "inline", "rounds": 1})
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    (tmp_path / "s.toml").write_text("\n".join([*lines, "grid.seed = [0, 1, 2, 3, 4]"]))
    return tmp_path / "s.toml"


def dry_run(file, *words):
    return CliRunner().invoke(app, ["sweep", str(file), "--out", str(file.parent / "out"), "--dry-run", *words])


def test_shards_share_out_every_run_once(file):
    names = [dry_run(file, "--shard", f"{number}/3").stdout.split()[1::2] for number in (1, 2, 3)]
    assert names == [["seed=0", "seed=3"], ["seed=1", "seed=4"], ["seed=2"]]
    assert not (file.parent / "out").exists()


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1/0", "1", "a/b", "1/2/3"])
def test_a_bad_shard_is_refused(file, shard):
    done = dry_run(file, "--shard", shard)
    assert (done.exit_code, "I from 1 to N" in done.stderr) == (2, True)


def test_a_dry_run_names_each_fault_in_the_data_once(file, own_digits):
    file.write_text(file.read_text() + '\ngrid.domains = ["plain,slanted", "plain,tinted", "nowhere"]')
    (own_digits / "tinted/0/broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    done = dry_run(file)
    assert (done.exit_code, done.stdout.split()[:6:2]) == (2, ["new", "refused", "refused"])
    assert [done.stderr.count(text) for text in ("broken.png", "no domain 'nowhere'")] == [1, 1]


def test_a_dry_run_finds_that_the_data_is_missing(file):
    done = dry_run(file, "--data", str(file.parent / "absent"))
    assert (done.exit_code, "absent" in done.stderr) == (2, True)


@pytest.mark.runs
def test_shards_share_a_folder_but_never_a_run(file):
    out, said = file.parent / "out", []
    out.mkdir()
    with FileLock(out / ".sweep-1-of-3.lock"), FileLock(out / ".seed=4.lock"):
        assert run_sweep(read_sweep(file, {}), out, 1, said.append, Shard(2, 3)) == ["seed=4"]
    assert said[-1] == "[2/2] seed=4: left as it is. Another sweep is making it."
    assert dry_run(file).stdout.split()[::2] == ["new", "finished", "new", "new", "new"]


@pytest.mark.system
def test_the_slurm_example_makes_the_shard_of_its_job(file):
    environment = os.environ | {"SLURM_ARRAY_TASK_ID": "3", "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    words = ["bash", ROOT / "examples/slurm-sweep.sh", file, "--out", file.parent / "out"]
    assert "1 of 1 runs of shard 3/8 are finished" in subprocess.check_output(words, env=environment, text=True)
    assert [path.parent.name for path in file.parent.glob("out/*/results.json")] == ["seed=2"]
