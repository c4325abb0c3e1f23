"""What a report is about: benchmarks of runs, comparisons, and models that were changed after training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING

from fedshift.api import Run
from fedshift.common.errors import UserError
from fedshift.common.results.results_file import RESULTS_FILE, load_results
from fedshift.common.results.scores import Scores
from fedshift.common.storage.files import read_json
from fedshift.common.storage.formats import COMPARISON
from fedshift.common.storage.run_folder import RunFolder
from fedshift.report.groups import Benchmark, Record, benchmarks_of, folders_with, nothing_in, short_name

if TYPE_CHECKING:
    from fedshift.common.evaluation.metrics import AnyCounts

_COMPARISON_FILE = "comparison.json"


def stored_counts(file: Path) -> "dict[str, AnyCounts]":
    """By site. Old runs have none, and neither have those whose scores were masked."""
    from fedshift.common.evaluation.count_records import load_counts

    return load_counts(file) if file.exists() else {}


class StoredComparison:
    """A folder that `fedshift compare` has written."""

    def __init__(self, folder: Path) -> None:
        self.found = read_json(folder / _COMPARISON_FILE, COMPARISON)
        by_fold = [folder / f"fold-{fold + 1}/federated" for fold in range(self.found["folds_done"])]
        self.runs = by_fold if by_fold[0].exists() else [folder / "run"]
        self.first = Record(Run(self.runs[0]))
        self.title = f"{short_name(self.first.benchmark[1])}, comparison: {', '.join(self.found['personal'])}"

    def scores(self, arm: str) -> dict[str, Scores]:
        return {site: Scores(**each) for site, each in self.found[arm].items()}

    def counts(self) -> "dict[str, AnyCounts]":
        """Of the personal models, over all the folds that were scored."""
        folds = [stored_counts(RunFolder(run).counts) for run in self.runs]
        return {
            site: reduce(add, (fold[site] for fold in folds))
            for site, first in folds[0].items()
            if all(type(fold.get(site)) is type(first) for fold in folds)
        }


@dataclass
class Subjects:
    benchmarks: list[Benchmark] = field(default_factory=list)
    comparisons: list[StoredComparison] = field(default_factory=list)
    changed_models: list[Record] = field(default_factory=list)  # by `threshold`, `adapt` or `withdraw`
    notes: list[str] = field(default_factory=list)  # why anything was left out


def subjects_in(folders: Sequence[Path]) -> Subjects:
    """The runs inside a comparison count only as its parts."""
    found = Subjects()
    compared = folders_with(_COMPARISON_FILE, folders)
    trained = []
    for path in [*compared, *folders_with(RESULTS_FILE, folders)]:
        try:
            if path in compared:
                found.comparisons.append(StoredComparison(path))
            elif any(path.is_relative_to(folder) for folder in compared):
                continue
            elif _was_changed(path):
                found.changed_models.append(Record(Run(path)))
            else:
                trained.append(path)
        except (UserError, KeyError) as error:
            found.notes.append(f"{path} is left out: {error}")
    found.benchmarks, notes = benchmarks_of(trained)
    found.notes += notes
    if not (found.benchmarks or found.comparisons or found.changed_models):
        raise nothing_in(folders, found.notes)
    return found


def _was_changed(folder: Path) -> bool:
    results = load_results(folder)
    return results.status == "completed" and any(event.action != "trained" for event in results.history[-1:])
