"""What every side knows of a scenario: its settings, its figures and its tables. Nothing here imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from fedshift.common.config.catalogue import entry
from fedshift.common.config.options import SettingGroup, dashed, keys_of, unset_values
from fedshift.common.config.settings import IN_EVERY_SCENARIO, Settings, is_pretrained
from fedshift.common.errors import UserError, suggest
from fedshift.common.results.results_file import Accuracy, Results

Values = Mapping[str, Any]
Columns = dict[str, list[float]]  # a report's figures for one row, each with a value per seed


@dataclass
class Closing:
    """What a finished run prints."""

    title: str
    table: list[list[str]]
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Scenario(ABC):
    name: ClassVar[str]
    family: ClassVar[str]  # Scenarios of one family share their methods, and the catalogue's settings.
    groups: ClassVar[tuple[type[SettingGroup], ...]]  # its settings, besides those of every scenario
    trains_all_at_once: ClassVar[bool] = False  # whether every labelled site is in every sum
    implied_by: ClassVar[tuple[str, ...]] = ()  # settings that choose it when the user names no scenario
    presets: ClassVar[Mapping[str, Values]]
    pretrained: ClassVar[Mapping[str, Values]]  # what changes in each preset when the backbone is pretrained
    on_wide_features: ClassVar[Values] = {}  # If there are any, a user's own images get these and the wide readout.
    headline: ClassVar[tuple[str, ...]]  # the keys of results.json that sum a run up
    between_domains: ClassVar[str] = ", "  # in a title
    # For `check_method`: settings for learning the demo, and what changes for its short runs.
    trial: ClassVar[Values]
    short_trial: ClassVar[Values] = {}

    @cached_property
    def keys(self) -> set[str]:
        """The common settings that mean something here."""
        return {key for group in (*IN_EVERY_SCENARIO, *self.groups) for key in keys_of(group)}

    @cached_property
    def switched_off(self) -> dict[str, Any]:
        """The other scenarios' settings, whatever their defaults are. Their numbers are left out, as none is read."""
        flags = {dashed(name): False for name, info in Settings.model_fields.items() if info.annotation is bool}
        return {key: value for key, value in (unset_values(Settings) | flags).items() if key not in self.keys}

    def defaults(self, preset: str, dataset: str, asked: Callable[[str], Any]) -> dict[str, Any]:
        """The values that a preset gives on a dataset. `asked` tells what the user chose for a key."""
        if preset not in self.presets:
            raise UserError(f"Unknown preset '{preset}'. {suggest(preset, self.presets)}")
        described = entry(dataset)
        values = {"domains": described.domains, **self.presets[preset]}
        for key in (self.family, f"{self.family}/{preset}", f"{self.name}/{preset}"):
            values |= described.settings.get(key, {})
        if is_pretrained(asked("backbone") or values["backbone"]):
            values |= self.pretrained[preset]
        return {key: value for key, value in values.items() if key in self.keys}

    def settle(self, settings: Settings, chosen_in: Callable[[str], int]) -> Settings:
        """Fit this scenario's settings together, for a new run. Of two keys, the one chosen later counts."""
        return settings

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Refuse settings of this scenario that contradict each other."""

    def as_methods_see(self, settings: Settings) -> Settings:
        return settings

    @abstractmethod
    def busy_clients(self, settings: Settings) -> int:
        """The most clients that train at once."""

    @abstractmethod
    def introduce(self, settings: Settings) -> str:
        """The part that each domain plays, in a few words."""

    @abstractmethod
    def figures(self, settings: Settings, scores: list[Accuracy]) -> dict[str, Any]:
        """This scenario's part of results.json, from the scores at the end of each finished task."""

    @abstractmethod
    def conclude(self, results: Results, folder: Path) -> Closing: ...

    def task_domains(self, settings: Settings) -> dict[int, str]:
        """The domain that each task of this run brings. Empty if all train together."""
        return {}

    def continued(self, run: Path, is_simulated: bool) -> dict[str, Any]:
        """The settings under which `--init-from` goes on from such a run."""
        raise UserError(
            f"--init-from continues an incremental or cross-silo run, but the scenario of {run} is {self.name}."
        )

    def carried_scores(self, scores: list[Accuracy], domains: int) -> list[Accuracy]:
        """The scores of a run on that many domains, as a run that continues it counts their tasks."""
        return [score.model_copy(update={"task": domains - 1}) for score in scores]

    def ordered(self, domains: Sequence[str]) -> tuple[str, ...]:
        """Equal for runs that belong in one table."""
        return tuple(sorted(domains))

    def task_names(self, domains: Sequence[str]) -> Sequence[str]:
        """For a figure of the accuracy after each task. Empty if there is only one."""
        return ()

    def unprotected(self, settings: Settings) -> list[str]:
        """What lies outside a run's privacy guarantee in this scenario alone."""
        return []

    def sum_up(self, results: Results) -> str:
        figures = {key: getattr(results, key) for key in self.headline}
        return "  ".join(f"{key} {value:.2f}" for key, value in figures.items() if value is not None)

    def final_accuracy(self, results: Results) -> float | None:
        return results.last

    def accuracies(self, results: Results, domain: str) -> list[float]:
        """Each accuracy that a run has recorded for the domain at the end of a task."""
        return [step.per_domain[domain] for step in results.steps if domain in step.per_domain]

    def variant(self, results: Results) -> str | None:
        """The domain that plays a special part. Runs that differ only in it share a row of a report."""
        return None

    def scored_on(self, results: Results) -> str:
        """Runs that differ in this never share a table."""
        return results.scored_on

    @abstractmethod
    def table(self, rows: Sequence[Sequence[Results]]) -> tuple[str, list[Columns]]:
        """What a report's figures are, and those figures for each row of runs."""

    def is_partly_scored(self, results: Results) -> bool:
        return any(step.unscored_sites for step in results.steps)

    def _by_variant(self, rows: Sequence[Sequence[Results]]) -> list[Columns]:
        """A column for each variant. Their mean is taken only for the seeds that have them all."""
        variants = sorted({str(self.variant(run)) for runs in rows for run in runs})
        tables = []
        for runs in rows:
            finals = {(run.seed, self.variant(run)): self.final_accuracy(run) for run in runs}
            scores = {key: value for key, value in finals.items() if value is not None}
            seeds = sorted({seed for seed, _ in scores})
            columns = {name: [scores[seed, name] for seed in seeds if (seed, name) in scores] for name in variants}
            whole = [seed for seed in seeds if all((seed, name) in scores for name in variants)]
            if len(variants) > 1:
                columns[apart("Mean", variants)] = [fmean(scores[seed, name] for name in variants) for seed in whole]
            tables.append(columns)
        return tables


def apart(title: str, domains: Sequence[str]) -> str:
    """A column's title that no domain has."""
    return f"{title} (all)" if title in domains else title
