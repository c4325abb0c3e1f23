"""Progress and results in a terminal."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TextIO

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fedshift.common.config.config import Config
from fedshift.common.evaluation.verdict import scores_table
from fedshift.common.method import Server
from fedshift.common.results.results_file import load_results
from fedshift.common.scenarios import find_scenario
from fedshift.common.text import shown_lines
from fedshift.server_app.reporting.observer import Observer
from fedshift.terminal import plain_console, print_scores, print_table


class ConsoleObserver(Observer):
    """A progress bar on a terminal, and one line per round anywhere else."""

    def __init__(self, output: TextIO | None, on_start: Callable[[Path], object]) -> None:
        super().__init__()
        self._on_start = on_start
        self._console = plain_console(output=output)
        columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def introduce(self, config: Config) -> None:
        settings = config.settings
        domains = config.scenario.introduce(settings)
        self.say(
            f"{config.method.name} on {settings.dataset} ({domains}): preset {settings.preset}, "
            f"{settings.backbone} at {settings.image_size} px, seed {settings.seed}."
        )
        if settings.init_from:
            self.say(f"Continuing {settings.init_from}, which has learnt {', '.join(settings.earlier_domains)}.")

    def summarise(self, server: Server) -> None:
        if options := server.options.model_dump(by_alias=True, exclude_none=True):
            self.say(f"Options: {' '.join(f'{key}={value}' for key, value in options.items())}")

    def started(self, folder: Path, done: int, total: int) -> None:
        self._on_start(folder)
        super().started(folder, done, total)
        self._bar.update(self._task, total=total, completed=done, description=f"round {done}/{total}")

    def round_ended(self, row: dict[str, Any]) -> None:
        self._bar.update(self._task, completed=row["round"], description=self.describe(row))
        if "pooled_accuracy" in row or not self._console.is_terminal:
            super().round_ended(row)

    def say(self, text: str) -> None:
        self._console.print(shown_lines(text), soft_wrap=True)

    def show_warning(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def conclude(self, folder: Path) -> None:
        results = load_results(folder)
        closing = find_scenario(results.scenario).conclude(results, folder)
        if closing.title:
            self.say(closing.title)
        if closing.table:
            print_table(self._console, closing.table)
        for line in closing.lines:
            self.say(line)
        if results.shared_evaluation:
            self.say(f"\nThe shared model of {results.method}, on the {results.scored_on} images:")
            print_table(self._console, scores_table(results.shared_evaluation))
        if results.evaluation:
            model = (
                "Each site's own head, which --site chooses"
                if results.site_heads
                else f"The final model of {results.method}"
            )
            self.say(f"\n{model}, on the {results.scored_on} images:")
            print_scores(self._console, results.evaluation)
        for line in results.privacy.get("statement", ()):
            self.say(line)
        for warning in closing.warnings:
            self.warn(warning)
        if results.withheld_images:
            self.warn(f"{results.withheld_images} images were withheld, in shards smaller than min-shard.")
        if results.dropped_replies:
            self.warn(f"{results.dropped_replies} replies were dropped; metrics.jsonl names them.")
        if results.unused_images:
            self.warn(f"{results.unused_images} files that may be images were not used; results.json says why.")
        self.say(
            f"{results.seconds:.0f} s on {', '.join(sorted(set(results.devices.values())))}, "
            f"{results.bytes_up / 1e6:.1f} MB up, {results.bytes_down / 1e6:.1f} MB down. Saved in {folder}"
        )
