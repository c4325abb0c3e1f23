"""Finding runs, and sorting them so that only those which differ in seed alone are ever averaged."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from fedshift.api import Run
from fedshift.common.config.options import Role
from fedshift.common.config.settings import RANDOM_BACKBONE, is_pretrained, keys_with
from fedshift.common.errors import UserError
from fedshift.common.results.results_file import RESULTS_FILE, Results, flaws, load_results
from fedshift.common.results.scores import Evaluation, Scores
from fedshift.common.scenarios import Scenario, find_scenario
from fedshift.common.scenarios.base import Columns, apart

Rows = Sequence[Sequence[Results]]
Measure = Callable[[Rows], tuple[str, list[Columns]]]  # like `Scenario.table`

OVERALL = "all sites"

_IGNORED = keys_with(Role.SAME_ROW)
_COLUMNS = ("backbone", "preset")  # Tables have a column for each of these.


def sites_of(evaluation: Evaluation) -> dict[str, Scores]:
    """In a simulation each domain is a site."""
    return evaluation.per_site or evaluation.per_domain


def short_name(data: str) -> str:
    """The name of a dataset, folder or manifest, without the place where it lies."""
    path = Path(data)
    return path.parent.name if path.stem.lower() in ("manifest", "labels", "metadata") else path.name


class Record:
    """A finished run, read once. No code that it names is imported."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.results = load_results(run.folder)
        self.config = run.config
        self.scenario = find_scenario(self.results.scenario)
        self.seed = self.results.seed
        self.variant = self.scenario.variant(self.results)

    @cached_property
    def choices(self) -> dict[str, Any]:
        """The settings, and the method's options."""
        return self.settings | self.config.get("options", {})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that can change the result, apart from the seed and the benchmark."""
        values: dict[str, Any] = {key: self.config.get(key) for key in self.scenario.keys - _IGNORED}
        if not any(device.startswith("cuda") for device in self.results.devices.values()):
            values["precision"] = values["precision"].replace("auto", "fp32")
        if self.results.dataset in ("demo", "office-caltech10", "pacs"):  # None of them is split by lists.
            del values["split-lists"]
        del values["cache-precision"]  # It moves an accuracy by less than another seed does.
        if is_pretrained(values["backbone"]):
            del values["backbone-width"]
        if values["backbone"] != RANDOM_BACKBONE:
            del values["mirror"]
        if self.config.get("engine") == "deployment":
            values["deployed on"] = sorted(self.results.devices)
        reference = self.config["method"] if ":" in self.config["method"] else ""
        if code := f"{reference} {self.results.fingerprints.get('code', '')}".strip():
            values["code"] = code
        values["backbone"] = values["backbone"].removeprefix("facebook/")
        return json.loads(json.dumps(values, sort_keys=True))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """`training` is of the pixels and labels that it trained on, and `listing` of all names, labels and splits."""
        return {key: value for key, value in self.results.fingerprints.items() if value and key != "code"}

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """By site, with the run's main scores last. Of a run with a target or a held-out site, only that one's."""
        if (evaluation := self.results.evaluation) is None:
            return {}
        sites = sites_of(evaluation)
        if self.variant:
            return {self.variant: (evaluation.per_domain | sites).get(self.variant, evaluation.overall)}
        return sites if len(sites) == 1 else sites | {apart(OVERALL, list(sites)): evaluation.overall}

    def figure(self, name: str) -> float | None:
        """Of the main scores. Old runs have only an accuracy."""
        if name == "accuracy":
            return self.scenario.final_accuracy(self.results)
        return getattr(list(self.scores.values())[-1], name) if self.scores else None

    def has_the_data_of(self, other: "Record") -> bool:
        """As far as can be told, for two runs with the same settings."""
        known = self.fingerprints.keys() & other.fingerprints.keys()
        comparable = known if self.variant == other.variant else known - {"training"}
        return all(self.fingerprints[key] == other.fingerprints[key] for key in comparable)

    @property
    def benchmark(self) -> tuple[str, str, tuple[str, ...], str]:
        results = self.results
        name = self.config.get("data", "sites") if results.dataset == "folder" else results.dataset
        return results.scenario, name, self.scenario.ordered(results.domains), self.scenario.scored_on(results)


@dataclass
class ReportRow:
    """Runs of one method with the same settings."""

    records: list[Record]
    differences: str = ""  # what sets it apart from the other groups of its benchmark
    label: str = ""  # its method, and as much as tells it from that method's other groups

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def results(self) -> list[Results]:
        return [record.results for record in self.records]

    @property
    def seeds(self) -> list[int]:
        return sorted({record.seed for record in self.records})

    @property
    def name_of_first(self) -> str:
        return f"{self.label}, seed {self.first.seed}" + (f", for {self.first.variant}" if self.first.variant else "")

    @property
    def flaws(self) -> list[str]:
        """Of the worst run in each respect."""
        return flaws(self.results)

    def accuracies(self, task: str, domain: str) -> list[float]:
        """Each run's accuracy on the domain after the task, whether the domain had come or was yet to come."""
        steps = [step for results in self.results for step in results.steps if step.domain == task]
        scores = [step.ahead | step.per_domain for step in steps]
        return [each[domain] for each in scores if domain in each]


@dataclass
class Benchmark:
    scenario: Scenario
    dataset: str
    domains: tuple[str, ...]
    scored_on: str
    groups: list[ReportRow] = field(default_factory=list)
    mixes_data: bool = False
    namesakes: int = 0  # earlier benchmarks with its title, on data in other places

    @property
    def title(self) -> str:
        name = short_name(self.dataset) + (f" ({self.namesakes + 1})" if self.namesakes else "")
        return f"{name}, {self.scenario.name}: {self.scenario.between_domains.join(self.domains)}"

    @property
    def records(self) -> list[Record]:
        return [record for group in self.groups for record in group.records]

    @property
    def ranked_by(self) -> str:
        """The papers' datasets go by accuracy. On a user's own images that would hide a rare class."""
        is_own = all(record.results.dataset == "folder" and record.scores for record in self.records)
        return "balanced_accuracy" if is_own else "accuracy"

    @property
    def tasks(self) -> Sequence[str]:
        """Empty if there is only one."""
        return self.scenario.task_names(self.domains)

    @property
    def finished_tasks(self) -> list[str]:
        finished = {step.domain for group in self.groups for results in group.results for step in results.steps}
        return [task for task in self.tasks if task in finished]

    def best(self, count: int) -> list[ReportRow]:
        """Best first."""

        def score(row: ReportRow) -> float:
            return fmean(record.figure(self.ranked_by) or 0 for record in row.records)

        return sorted(self.groups, key=score, reverse=True)[:count]


def collect(folders: Sequence[Path]) -> tuple[list[Benchmark], list[str]]:
    """The benchmarks of the runs at any depth below `folders`, and why any run was left out."""
    benchmarks, notes = benchmarks_of(folders_with(RESULTS_FILE, folders))
    if not benchmarks:
        raise nothing_in(folders, notes)
    return benchmarks, notes


def nothing_in(folders: Sequence[Path], notes: list[str]) -> UserError:
    return UserError("\n".join([f"There is no finished run in {', '.join(map(str, folders))}.", *notes]))


def benchmarks_of(runs: Collection[Path]) -> tuple[list[Benchmark], list[str]]:
    sorted_runs: dict[Any, dict[str, list[dict[Any, Record]]]] = {}
    notes = []
    for path in runs:
        try:
            run = Run(path)
            if (status := run.results["status"]) != "completed":
                notes.append(f"{path} is left out: its status is {status}.")
                continue
            record = Record(run)
            if (history := record.results.history) and history[-1].action != "trained":
                notes.append(f"{path} is left out: it has no scores of its own. See `fedshift record`.")
                continue
            key = json.dumps([record.results.method, record.settings, record.config.get("options")], sort_keys=True)
            alike = _with_the_same_data(record, sorted_runs.setdefault(record.benchmark, {}).setdefault(key, []))
        except (UserError, KeyError) as error:
            notes.append(f"{path} is left out: {error}")
            continue
        if (twin := alike.setdefault((record.seed, record.variant), record)) is not record:
            notes.append(f"{path} is left out: it repeats {twin.run.folder}.")
    benchmarks: list[Benchmark] = []
    for described, groups in sorted(sorted_runs.items()):
        benchmark = Benchmark(find_scenario(described[0]), *described[1:])
        benchmark.groups = [
            ReportRow([alike[key] for key in sorted(alike)]) for name in sorted(groups) for alike in groups[name]
        ]
        _tell_apart(benchmark.groups)
        listings = {record.fingerprints.get("listing") for group in benchmark.groups for record in group.records}
        if len(listings - {None}) > 1 or len(benchmark.groups) > len(groups):
            _name_the_data(benchmark)
        while any(other.title == benchmark.title and other.dataset != benchmark.dataset for other in benchmarks):
            benchmark.namesakes += 1
        benchmarks.append(benchmark)
    return benchmarks, notes


def _with_the_same_data(record: Record, candidates: list[dict[Any, Record]]) -> dict[Any, Record]:
    for runs in candidates:
        if all(map(record.has_the_data_of, runs.values())):
            return runs
    candidates.append({})
    return candidates[-1]


def _name_the_data(benchmark: "Benchmark") -> None:
    """Rows on the same files get the same name, unless their pixels differ."""
    benchmark.mixes_data = True
    names = [(group.label, group.first.fingerprints.get("listing", "")[:6]) for group in benchmark.groups]
    for group, (label, listing) in zip(benchmark.groups, names, strict=True):
        training = group.first.fingerprints.get("training", "unknown")[:7] if names.count((label, listing)) > 1 else ""
        name = f"data={'-'.join(filter(None, [listing, training])) or 'unknown'}"
        group.differences = ", ".join(filter(None, [group.differences, name]))
        group.label = f"{label} [{name}]"


def folders_with(file: str, folders: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        for path in sorted(Path(place) for place, _, files in os.walk(folder) if file in files):
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _tell_apart(groups: list[ReportRow]) -> None:
    """`differences` has all that varies within a method, and the settings that depart from those of most rows."""

    def words(values: dict[str, Any]) -> list[str]:
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()]

    def varying(own: dict[str, Any], others: list[dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in own.items() if any(other.get(key) != value for other in others)}

    def is_usual(key: str, value: Any) -> bool:
        return 2 * sum(group.first.settings.get(key) == value for group in groups) > len(groups)

    for group in groups:
        method, settings = group.first.results.method, group.first.settings
        kin = [other.first for other in groups if other.first.results.method == method]
        options = varying(group.first.config.get("options", {}), [other.config.get("options", {}) for other in kin])
        apart = varying(settings, [other.settings for other in kin])
        unusual = {key: value for key, value in settings.items() if key in apart or not is_usual(key, value)}
        group.differences = ", ".join(words(options | {key: unusual[key] for key in unusual if key not in _COLUMNS}))
        named = words(({"backbone": apart["backbone"]} if "backbone" in apart else apart) | options)
        group.label = method + (f" ({', '.join(named)})" if named else "")
