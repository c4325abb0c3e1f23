"""A comparison from separate runs: for each fold, one of every model that is compared."""

import filecmp
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedshift.common.config.request import Request, read_run_config
from fedshift.common.errors import UserError
from fedshift.common.evaluation.coarse import coarsened
from fedshift.common.evaluation.count_records import load_counts
from fedshift.common.evaluation.counts import Counts, add_to
from fedshift.common.evaluation.metrics import AnyCounts, gaps_between, scores_of
from fedshift.common.results.comparison import ARMS, SiteComparison
from fedshift.common.results.results_file import Results, load_results
from fedshift.common.storage.files import name_for_a_file
from fedshift.common.storage.run_folder import RunFolder
from fedshift.experiments.sweep import Cell, note_keys, state_of

CarryOut = Callable[[Request], object]  # It makes one run, and returns when that has finished.


@dataclass
class FoldRuns:
    settings: dict[str, Any]
    out: Path
    carry_out: CarryOut
    say: Callable[[str], None]
    results: list[Results] = field(default_factory=list)
    _counts: dict[str, dict[str, AnyCounts]] = field(default_factory=lambda: {arm: {} for arm in ARMS})
    _by_image: set[str] = field(default_factory=set)  # the sites whose patients are not known

    def __post_init__(self) -> None:
        self._deployed = self.settings.get("engine") == "deployment"
        self._first = RunFolder(self.out / "fold-1/federated")

    def _settings_of_the_first(self) -> dict[str, Any]:
        """Every run repeats them, so that a default which has changed meanwhile cannot make one arm differ."""
        if not self._first.config.exists():
            return {}
        stored = read_run_config(self._first.path)
        return {key: value for key, value in stored.items() if key != "domains"}

    def add(self, fold: int) -> None:
        # The first run is resumed even if it has finished, because that refuses images that have changed.
        together = self._run("federated", fold, {}, again=fold == 1)
        sites = self._count("personal", together.counts)
        self._count("federated", together.shared_counts if together.shared_counts.exists() else together.counts)
        if len(sites) < 2:
            raise UserError(f"A comparison needs two sites or more, but there is only '{sites[0]}'.")
        shared = {"site-heads": False}
        if not self._deployed:
            self._count("pooled", self._run("pooled", fold, shared | {"pooled": True}).counts)
        for site in sites:
            only = {"sites" if self._deployed else "domains": [site], "classes": list(self.results[0].classes)}
            self._count("alone", self._run("alone", fold, shared | only, site).counts, site)
            if (alone := self.results[-1].evaluation) and alone.by_image:  # It names domains, all of them this site's.
                self._by_image.add(site)
            self._count("unseen", self._run("unseen", fold, shared | {"hold-out": site}, site).counts, site)

    def by_site(self) -> dict[str, SiteComparison]:
        found = {}
        for site, federated in self._counts["federated"].items():
            counts = {arm: each[site] for arm, each in self._counts.items() if each}
            if any((each.images_by_class != federated.images_by_class).any() for each in counts.values()):
                raise UserError(f"The runs in {self.out} scored different images of {site}. Choose another --out.")
            scores = {arm: scores_of(each, self.results[0].classes) for arm, each in counts.items()}
            by_image = site in self._by_image
            found[site] = SiteComparison(scores=scores, differences=gaps_between(counts), by_image=by_image)
        return found

    def _run(
        self, arm: str, fold: int, changes: dict[str, Any], site: str | None = None, again: bool = False
    ) -> RunFolder:
        """Make it, unless it has finished."""
        name = f"fold-{fold}/{arm}" + (f"-{name_for_a_file(site, 254 - len(arm))}" if site else "")
        cell = Cell(name, self.settings | changes | {"fold": fold})
        folder = self.out / name
        state = state_of(cell, folder)
        title = f"Fold {fold} of {self.settings['folds']}: {arm}" + (f", {site}" if site else "")
        self.say(f"{title} (done)" if state == "finished" else title)
        note_keys(cell, folder)
        if state == "new":
            self.carry_out(Request([self._settings_of_the_first(), cell.settings], folder))
        elif state == "broken" or again:
            self.carry_out(Request([read_run_config(folder), cell.settings], folder, resume=True))
        self._share_frozen_blocks(RunFolder(folder).frozen)
        results = load_results(folder)
        self.results.append(results)
        if results.evaluation is None or results.evaluation.unscored_sites:
            raise UserError(
                f"Not every site has scored {folder}. If one was offline, resume that run and go on. "
                "If a fold has too few of a site's patients for its min-shard, use fewer --folds."
            )
        return RunFolder(folder)

    def _count(self, arm: str, file: Path, site: str | None = None) -> list[str]:
        """Add the counts of the one `site`, or of all. Return their names."""
        counts = {key: each for key, each in load_counts(file).items() if site in (None, key)}
        for key, each in counts.items():
            add_to(self._counts[arm], key, self._of_one_kind(each))
        return list(counts)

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
