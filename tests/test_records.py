"""The published results follow from the records, and the records from the shipped sweeps."""

import runpy
import sys
import tomllib
from types import SimpleNamespace

import pytest

import fedshift
from fedshift.common.config.options import Role
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import plan
from fedshift.common.config.settings import keys_with
from fedshift.experiments.sweep import read_sweep
from fedshift.report.groups import Record
from fedshift.strategies import find_method
from tests.support.helpers import ROOT

sys.path.append(str(ROOT / "scripts"))
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/records.py")))
SWEEPS = sorted(file.stem for file in script.RECORDS.glob("*.jsonl"))


def test_the_pages_are_what_the_records_give():
    text = "".join(page.read_text(encoding="utf-8") for page in script.PAGES)
    assert all(f"<!-- records/{name} -->" in text for name in SWEEPS if name != script.FULL_SCALE)
    assert "<!-- protocols -->" in text
    assert script.rebuilt(text) == text


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_would_repeat_its_records_settings(name):
    cells = {cell.name: cell for cell in read_sweep(script.sweep_file(name), {})}
    for folder in script.unpacked(name).iterdir():
        record = Record(fedshift.load(folder))
        today = plan(Request([cells[folder.name].settings]), find_method).config.as_table()
        written = tomllib.loads((folder / "config.toml").read_text())["options"]
        today["options"] = record.config["options"] | {
            key: today["options"][key] for key in written.keys() & record.config["options"].keys()
        }  # Some came later.
        today.setdefault("domains", sorted(record.config["domains"]))  # Only the catalogue names them in advance.
        compared = {*record.settings, "options", "seed", "target", "domains"} - keys_with(Role.RESUME)
        keys = record.config.keys() & compared
        assert {key: record.config[key] for key in keys} == {key: today[key] for key in keys}, folder.name


def test_a_lead_pairs_runs_by_seed():
    def group(scores):
        return SimpleNamespace(
            records=[SimpleNamespace(seed=s, results=SimpleNamespace(last=x)) for s, x in scores.items()]
        )

    ours = group({0: 51, 1: 62, 2: 73, 3: 0})
    # Gaps of 1, 2 and 3 have a standard error of 1/√3, and t(0.975, 2) is 4.303.
    assert script.lead(ours, group({2: 70, 1: 60, 0: 50}), "last") == "+2.0 ± 2.5"
    assert script.lead(ours, group({0: 53, 1: 65, 2: 77}), "last") == "**−3.0 ± 2.5**"
    assert script.lead(ours, group({0: 50}), "last") == "–"
