"""Each command of docs/guides/papers.md, after its sweep has been shrunk to a few short runs on made-up images."""

import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.config.catalogue import entry
from fedshift.experiments.sweep import read_sweep
from tests.support.helpers import ROOT, short_run

GUIDE = (ROOT / "docs/guides/papers.md").read_text()
SWEEPS = sorted(path.stem for path in (ROOT / "sweeps/paper").glob("*.toml"))
# The guide's rows: what the paper has, the pattern of its sweeps, the command, and the figure's file if it is one.
ROWS = re.findall(r"^\| ([^|]+) \| `([\w*-]+)` \| `fedshift (report [^`]+)` \| (?:`([\w-]+)`)?", GUIDE, re.MULTILINE)
SHRUNK = {
    "rounds": 1,
    "local-epochs": 1,
    "batch-size": 8,
    "steps-per-epoch": 1,
    "precision": "fp32",
    "classes": "0,1,2,3",
}
# Which cells stay, by a pattern of their names. Of the rest, only the first target and seed stay.
KEPT = {
    "reffil-tables-1-to-4-digits-five": "(reffil|finetune)_order=1",
    "reffil-tables-1-to-4-feddomainnet": "reffil_order=1",
    "reffil-tables-1-to-4-office-caltech10": "reffil_order=2|fedl2p_order=2_pool=true",
    "reffil-tables-1-to-4-pacs": "reffil_order=2",
    "reffil-table-5": "finetune|reffil_cdap=true_dpcl=false_gpl=false",
    "reffil-protocols": "finetune",
    "fdac-table-1": "(fdac|source-only)_target",
    "fdac-table-2": "fdac_target",
    "fdac-table-3": "fdac_target",
    "fdac-table-5": "fdac_target",
    "fdac-table-6": "lambda1|target",
    "fdac-table-7": "lambda.=0.1|lambda1=1.0",
    "fdac-communication-office-home": "(fdac|kd3a)_local-epochs=[12]_",
    "fdac-communication-domainnet": "fada_local-epochs=[12]_",
    "fdac-features": "",
    "fdac-blocks": "blocks=(3|4|late)_",
    "fdac-augmentation": "augmentation=(domain|mixup)",
}


def sweeps_of(pattern):
    return [path.stem for path in sorted((ROOT / "sweeps/paper").glob(f"{pattern}.toml"))]


def test_the_guide_and_this_test_cover_every_sweep():
    assert sorted({name for _, pattern, _, _ in ROWS for name in sweeps_of(pattern)}) == SWEEPS == sorted(KEPT)


@pytest.fixture(scope="module")
def shrunk(digits, tiny_vit, tmp_path_factory):
    """From a sweep's name to the folder that holds `runs/NAME`."""
    root = tmp_path_factory.mktemp("papers")

    def data_for(dataset):
        for number, domain in enumerate(entry(dataset).domains):
            source = digits / ("plain", "slanted", "tinted")[number % 3]
            shutil.copytree(source, root / dataset / domain, dirs_exist_ok=True)
        return str(root / dataset)

    def make(name):
        if (root / "runs" / name).exists():
            return root
        cells = read_sweep(ROOT / f"sweeps/paper/{name}.toml", {})
        first = {key: cells[0].settings.get(key) for key in ("seed", "target")}
        for cell in cells:
            settings = cell.settings
            if re.match(KEPT[name], cell.name) and all(settings.get(key) == value for key, value in first.items()):
                small = SHRUNK | {"data": data_for(settings["dataset"])}
                if "rounds" in settings:
                    small |= {"rounds": 4 // settings["local-epochs"], "local-epochs": settings["local-epochs"]}
                small |= tiny_vit if "target" in settings else {"clients": 2, "clients-per-round": 2, "new-clients": 0}
                short_run(settings["method"], settings | small, root / "runs" / name / cell.name)
        return root

    return make


@pytest.mark.runs
@pytest.mark.parametrize(("pattern", "command"), dict.fromkeys((row[1], row[2]) for row in ROWS))
def test_a_shrunk_sweep_gives_its_table_or_figure(shrunk, monkeypatch, pattern, command):
    (root,) = {shrunk(name) for name in sweeps_of(pattern)}
    monkeypatch.chdir(root)
    words = [word for each in shlex.split(command) for word in (sorted(root.glob(each)) if "*" in each else [each])]
    done = CliRunner().invoke(app, list(map(str, words)))
    assert done.exit_code == 0, done.output
    assert "Warning" not in done.stderr
    tables = done.stdout.count("Backbone")
    assert tables == len(sweeps_of(pattern)) * (4 if "--per-task" in words else 2)  # The last is by site.
    assert bool(re.search(r"  [+−]\d+\.\d\d", done.stdout)) == ("--against" in words)
    folders = re.findall(r"^Wrote (.*):", done.stderr, re.MULTILINE)
    for figure in (row[3] for row in ROWS if row[2] == command and row[3]):
        assert len(folders) == len(sweeps_of(pattern))
        assert all((root / folder / f"{figure}.pdf").read_bytes().startswith(b"%PDF") for folder in folders)
