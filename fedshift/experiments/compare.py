"""The first question of a study: what does each site gain by federating? docs/guides/study.md describes the answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from fedshift.common.config.config import Config
from fedshift.common.config.request import Request, read_run_config
from fedshift.common.config.resolve import plan
from fedshift.common.config.stored import config_of_run
from fedshift.common.errors import UserError
from fedshift.common.machine import cores
from fedshift.common.method import Method
from fedshift.common.privacy.rules import LEAST_TO_SHARE
from fedshift.common.protocol.roster import CHANGED_IMAGES
from fedshift.common.results.comparison import ARMS, GAPS, SiteComparison
from fedshift.common.results.results_file import RESULTS_FILE, Results, flaws, load_results
from fedshift.common.scenarios.cross_silo import CrossSilo
from fedshift.common.storage.files import read_json, write_json
from fedshift.common.storage.formats import COMPARISON
from fedshift.common.storage.run_folder import RunFolder
from fedshift.datasets.partition.simulated_data import read_simulated, roster_of
from fedshift.datasets.partition.tiny_images import are_tiny
from fedshift.experiments.fold_runs import CarryOut, FoldRuns
from fedshift.experiments.sweep import Cell, note_keys, state_of
from fedshift.launch.launcher import Launcher
from fedshift.strategies import FOR_STUDIES, find_method

COMPARISON_FILE = "comparison.json"
_ONE_RUN = "run"  # its folder
_OURS = ("scenario", "hold-out", "pooled", "folds", "fold", "study")


@contextmanager
def simulating(given: dict[str, Any]) -> Iterator[tuple[dict[str, Any], CarryOut]]:
    """A simulated comparison's settings, and how it makes its runs: by default in one process, on all the cores."""
    has_workers = given.get("engine") in ("processes", "ray")
    settings = {"engine": "inline", "threads": 1 if has_workers else min(cores(), 8)} | given

    def carry_out(request: Request) -> None:
        assert request.out
        request.out.parent.mkdir(parents=True, exist_ok=True)
        with Path(f"{request.out}.log").open("a", encoding="utf-8") as log:
            launcher.launch(request, log)

    with Launcher() as launcher:
        yield settings, carry_out


@dataclass
class Comparison:
    settings: dict[str, Any]
    out: Path
    folds: int
    carry_out: CarryOut
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        if clash := [key for key in _OURS if key in self.settings]:
            raise UserError(f"`compare` sets '{clash[0]}' itself.")
        ours = ("fold-", "comparison", f"{_ONE_RUN}.")
        if self.out.is_file() or any(not f"{path.name.lstrip('.')}.".startswith(ours) for path in self.out.glob("*")):
            raise UserError(f"{self.out} is neither empty nor an earlier comparison. Choose another --out.")
        given = {"method": FOR_STUDIES, "keep-contributions": False, **self.settings}
        self.settings = given | {"scenario": CrossSilo.name, "folds": self.folds}
        config = plan(Request([self.settings]), find_method).config
        self._is_one_run = _fits_one_run(config) and not (self.out / "fold-1").exists()
        if not self._is_one_run and config.settings.secure_aggregation is True:
            raise UserError("This comparison trains and scores each site alone, which secure aggregation would forbid.")
        self._deployed = config.settings.deployed
        self._first = RunFolder(self.out / (_ONE_RUN if self._is_one_run else "fold-1/federated"))

    def run(self, stop_after: int | None = None) -> dict[str, Any]:
        """The file never loses a fold that it has."""
        if not self._deployed:
            self._tell_of_the_data()
        file = self.out / COMPARISON_FILE
        done = min(read_json(file, COMPARISON)["folds_done"], self.folds) if file.exists() else 0
        wanted = min(self.folds, max(done, stop_after or self.folds))
        if self._is_one_run:
            results = self._make_the_one_run(wanted)
            return self._write(results.comparison, [results], wanted)
        runs = FoldRuns({"secure-aggregation": False} | self.settings, self.out, self.carry_out, self.say)
        for fold in range(1, wanted + 1):
            runs.add(fold)
            if fold >= done:
                summary = self._write(runs.by_site(), runs.results, fold)
        return summary

    def _tell_of_the_data(self) -> None:
        """Once, since the runs themselves only write logs."""
        if (self._first.path / RESULTS_FILE).exists():
            stored = config_of_run(self._first.path, find_method).settings
            settings = stored.model_copy(update={"data": self.settings.get("data")})
            # A run that resumes keeps to its listing, but a new one would take files that have been added since.
            if read_simulated(settings).fingerprint() != load_results(self._first.path).fingerprints["listing"]:
                raise UserError(f"{CHANGED_IMAGES} Choose another --out.")
        else:
            settings = plan(Request([self.settings]), find_method, are_tiny).config.settings
        roster = roster_of(settings, self._first.listing)
        if len(roster.domains) < 2:
            raise UserError(f"A comparison needs two sites or more, but there is only '{roster.domains[0]}'.")
        for line in filter(None, (roster.account.reading, roster.account.passed_over)):
            self.say(line)
        for note in roster.notes:
            self.say(f"Warning: {note}")

    def _make_the_one_run(self, scored_folds: int) -> Results:
        folder = self._first.path
        cell = Cell(_ONE_RUN, self.settings | {"study": scored_folds})
        state = state_of(cell, folder)
        note_keys(cell, folder)
        self.say(f"All {self.folds} folds come from one run, in {folder}")
        if state == "new":
            self.carry_out(Request([cell.settings], folder))
        else:  # Even a finished one, because that refuses images that have changed.
            self.carry_out(Request([read_run_config(folder), cell.settings], folder, resume=True))
        return load_results(folder)

    def _write(self, sites: dict[str, SiteComparison], runs: list[Results], folds_done: int) -> dict[str, Any]:
        dumped = {site: each.model_dump(mode="json") for site, each in sites.items()}

        def by_site(part: str, key: str) -> dict[str, Any]:
            return {site: each[part][key] for site, each in dumped.items() if key in each[part]}

        found = COMPARISON.stamped({"method": runs[0].method, "classes": runs[0].classes})
        found |= {"folds": self.folds, "folds_done": folds_done, "flaws": flaws(runs)}
        found["by_image"] = sorted(site for site, each in sites.items() if each.by_image)
        found |= {arm: by_site("scores", arm) for arm in ARMS}
        for figure in ("auc", "balanced_accuracy"):
            known = {arm: [each[figure] for each in found[arm].values() if each[figure] is not None] for arm in ARMS}
            found[f"mean_{figure}"] = {arm: fmean(values) if values else None for arm, values in known.items()}
        found["differences"] = {f"{a} - {b}": by_site("differences", f"{a} - {b}") for a, b in GAPS}
        write_json(self.out / COMPARISON_FILE, COMPARISON, found)
        return found


def _fits_one_run(config: Config) -> bool:
    """Every model must follow from exact sums, of which each site may have the total."""
    settings = config.settings
    is_from_sums = config.method.head_from is not Method.head_from
    has_other_splits = settings.calibration or settings.validation
    has_too_few_sites = settings.deployed and len(settings.sites) < LEAST_TO_SHARE
    return is_from_sums and not (settings.epsilon or has_other_splits or has_too_few_sites)
