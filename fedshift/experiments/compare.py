"""The first question of a study: what does each site gain by federating? docs/guides/study.md describes the answer."""

import filecmp
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fedshift.common.config.request import Request, read_run_config
from fedshift.common.config.resolve import plan
from fedshift.common.config.stored import config_of_run
from fedshift.common.errors import UserError
from fedshift.common.evaluation.coarse import coarsened
from fedshift.common.evaluation.count_records import load_counts
from fedshift.common.evaluation.counts import Counts, add_to
from fedshift.common.evaluation.metrics import AnyCounts, differences, scores_of
from fedshift.common.machine import cores
from fedshift.common.protocol.roster import CHANGED_IMAGES
from fedshift.common.results.results_file import RESULTS_FILE, Results, flaws, load_results
from fedshift.common.scenarios.cross_silo import CrossSilo
from fedshift.common.storage.files import name_for_a_file, read_json, write_json
from fedshift.common.storage.formats import COMPARISON
from fedshift.common.storage.run_folder import RunFolder
from fedshift.datasets.partition.simulated_data import read_simulated, roster_of
from fedshift.experiments.sweep import Cell, note_keys, state_of
from fedshift.launch.launcher import Launcher
from fedshift.report.comparison import ARMS
from fedshift.strategies import FOR_STUDIES, find_method

COMPARISON_FILE = "comparison.json"
GAPS = (("federated", "alone"), ("federated", "pooled"), ("unseen", "alone"))
_OURS = ("scenario", "hold-out", "pooled", "folds", "fold")


CarryOut = Callable[[Request], object]  # It makes one run, and returns when that has finished.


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
    _counts: dict[str, dict[str, AnyCounts]] = field(default_factory=lambda: {arm: {} for arm in ARMS})
    _runs: list[Results] = field(default_factory=list)
    _by_image: set[str] = field(default_factory=set)  # the sites whose patients are not known

    def __post_init__(self) -> None:
        if clash := [key for key in _OURS if key in self.settings]:
            raise UserError(f"`compare` sets '{clash[0]}' itself.")
        self.settings = {
            "method": FOR_STUDIES,
            "keep-contributions": False,
            "secure-aggregation": False,
            **self.settings,
            "scenario": CrossSilo.name,
            "folds": self.folds,
        }
        settings = plan(Request([self.settings]), find_method).config.settings
        if settings.secure_aggregation:
            raise UserError("A comparison trains and scores each site alone, which secure aggregation would forbid.")
        self._deployed = settings.deployed
        self._resolved = settings
        self._first = RunFolder(self.out / "fold-1/federated")
        others = [path for path in self.out.glob("*") if not path.name.lstrip(".").startswith(("fold-", "comparison"))]
        if others or self.out.is_file():
            raise UserError(f"{self.out} is neither empty nor an earlier comparison. Choose another --out.")

    def run(self, stop_after: int | None = None) -> dict[str, Any]:
        """The file is written after every fold, with the folds so far. It never loses a fold that it has."""
        self._refuse_other_files()
        if not self._deployed:
            self._tell_of_the_data()
        file = self.out / COMPARISON_FILE
        done = read_json(file, COMPARISON)["folds_done"] if file.exists() else 0
        for fold in range(1, min(self.folds, max(done, stop_after or self.folds)) + 1):
            self._fold(fold)
            if fold >= min(done, self.folds):
                summary = self._summary(fold)
                write_json(file, COMPARISON, summary)
        return summary

    def _tell_of_the_data(self) -> None:
        """Once, since the runs themselves only write logs."""
        roster = roster_of(self._resolved, self._first.listing)
        for line in filter(None, (roster.account.reading, roster.account.passed_over)):
            self.say(line)
        for note in roster.notes:
            self.say(f"Warning: {note}")

    def _refuse_other_files(self) -> None:
        """A run that resumes keeps to its listing, but a new one would take files that have been added since."""
        if self._deployed or not (self._first.path / RESULTS_FILE).exists():
            return
        stored = config_of_run(self._first.path, find_method).settings
        now = read_simulated(stored.model_copy(update={"data": self.settings.get("data")}))
        if now.fingerprint() != load_results(self._first.path).fingerprints["listing"]:
            raise UserError(f"{CHANGED_IMAGES} Choose another --out.")

    def _settings_of_the_first(self) -> dict[str, Any]:
        """Every run repeats them, so that a default which has changed meanwhile cannot make one arm differ."""
        if not self._first.config.exists():
            return {}
        stored = read_run_config(self._first.path)
        return {key: value for key, value in stored.items() if key != "domains"}

    def _fold(self, fold: int) -> None:
        # The first run is resumed even if it has finished, because that refuses images that have changed.
        sites = list(self._arm("federated", fold, {}, again=fold == 1))
        if len(sites) < 2:
            raise UserError(f"A comparison needs two sites or more, but there is only '{sites[0]}'.")
        classes = list(self._runs[0].classes)
        if not self._deployed:
            self._arm("pooled", fold, {"pooled": True})
        for site in sites:
            self._arm("alone", fold, {"sites" if self._deployed else "domains": [site], "classes": classes}, site)
            if (alone := self._runs[-1].evaluation) and alone.by_image:  # It names domains, all of them this site's.
                self._by_image.add(site)
            self._arm("unseen", fold, {"hold-out": site}, site)

    def _arm(
        self, arm: str, fold: int, changes: dict[str, Any], site: str | None = None, again: bool = False
    ) -> dict[str, AnyCounts]:
        """Make the run unless it has finished, and add its counts: those of the one `site`, or of all."""
        name = f"fold-{fold}/{arm}" + (f"-{name_for_a_file(site, 254 - len(arm))}" if site else "")
        cell = Cell(name, self.settings | changes | {"fold": fold})
        folder = self.out / name
        state = state_of(cell, folder)
        title = f"Fold {fold} of {self.folds}: {arm}" + (f", {site}" if site else "")
        self.say(f"{title} (done)" if state == "finished" else title)
        note_keys(cell, folder)
        if state == "new":
            self.carry_out(Request([self._settings_of_the_first(), cell.settings], folder))
        elif state == "broken" or again:
            self.carry_out(Request([read_run_config(folder), cell.settings], folder, resume=True))
        self._share_frozen_blocks(RunFolder(folder).frozen)
        results = load_results(folder)
        self._runs.append(results)
        if results.evaluation is None or results.evaluation.unscored_sites:
            raise UserError(
                f"Not every site has scored {folder}. If one was offline, resume that run and go on. "
                "If a fold has too few of a site's patients for its min-shard, use fewer --folds."
            )
        stored = load_counts(RunFolder(folder).counts)
        counts = {key: self._of_one_kind(each) for key, each in stored.items() if site in (None, key)}
        for key, each in counts.items():
            add_to(self._counts[arm], key, each)
        return counts

    def _of_one_kind(self, counts: AnyCounts) -> AnyCounts:
        """A deployed run may have stored fine counts or coarse ones."""
        return coarsened(counts, math.inf, 0) if self._deployed and isinstance(counts, Counts) else counts

    def _share_frozen_blocks(self, file: Path) -> None:
        """Every run has the same, so a link saves their size dozens of times."""
        first = self._first.frozen
        if file.exists() and not file.samefile(first) and filecmp.cmp(file, first, shallow=False):
            with suppress(OSError):  # Some file systems have no links.
                file.with_suffix(".link").hardlink_to(first)
                file.with_suffix(".link").replace(file)

    def _summary(self, folds_done: int) -> dict[str, Any]:
        first = self._runs[0]
        counts = self._counts
        for arm in ARMS:
            for site, each in counts[arm].items():
                if (each.images_by_class != counts["federated"][site].images_by_class).any():
                    raise UserError(f"The runs in {self.out} scored different images of {site}. Choose another --out.")
        scores = {arm: {site: scores_of(each, first.classes) for site, each in counts[arm].items()} for arm in ARMS}
        summary = COMPARISON.stamped({"method": first.method, "classes": first.classes})
        found: dict[str, Any] = summary | {"folds": self.folds, "folds_done": folds_done, "flaws": flaws(self._runs)}
        found["by_image"] = sorted(self._by_image)
        found |= {arm: {site: each.model_dump() for site, each in scores[arm].items()} for arm in ARMS}
        aucs = {arm: [each.auc for each in scores[arm].values() if each.auc is not None] for arm in ARMS}
        found["mean_auc"] = {arm: fmean(values) if values else None for arm, values in aucs.items()}
        found["differences"] = {
            f"{ours} - {theirs}": {site: differences(counts[ours][site], each) for site, each in counts[theirs].items()}
            for ours, theirs in GAPS
        }
        return found
