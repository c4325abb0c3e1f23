"""Progress and results in a terminal."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fedshift.common.config.resolve import Config
from fedshift.common.method import Server
from fedshift.common.text import shown_lines
from fedshift.server_app.observer import Observer
from fedshift.terminal import plain_console, print_table


class ConsoleObserver(Observer):
    """A progress bar on a terminal, and one line per round anywhere else."""

    def __init__(self, on_start: Callable[[Path], object]) -> None:
        super().__init__()
        self._on_start, self._console = on_start, plain_console()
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
        domains = " > ".join(settings.domains)
        if settings.target:
            domains = f"{', '.join(name for name in settings.domains if name != settings.target)} > {settings.target}"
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

    def conclude(self, results: dict[str, Any], folder: Path) -> None:
        if "steps" in results:
            self.say(f"{results['method']}: {results['scored_on']} accuracy (%)")
            print_table(self._console, _matrix(results))
            forgetting = "unknown" if results["forgetting"] is None else f"{results['forgetting']:.2f}"
            self.say(f"Avg {results['avg']:.2f}   Last {results['last']:.2f}   Forgetting {forgetting}")
            if unscored := [name for name in results["domains"] if name not in results["steps"][-1]["per_domain"]]:
                self.warn(f"Last leaves out {', '.join(unscored)}. To score an earlier domain, supply its test folder.")
        else:
            print_table(self._console, _target_table(results))
        if "steps" not in results and results["target_accuracy"] is None:
            self.say(f"To label the target's images: fedshift predict {shlex.quote(str(folder))} IMAGES --csv FILE")
        if results["withheld_images"]:
            self.warn(f"{results['withheld_images']} images were withheld, in shards smaller than min-shard.")
        if results["dropped_replies"]:
            self.warn(f"{results['dropped_replies']} replies were dropped; metrics.jsonl names them.")
        if results.get("unused_images"):
            self.warn(f"{results['unused_images']} files that may be images were not used; results.json says why.")
        self.say(
            f"{results['seconds']:.0f} s on {', '.join(sorted(set(results['devices'].values())))}, "
            f"{results['bytes_up'] / 1e6:.1f} MB up, {results['bytes_down'] / 1e6:.1f} MB down. Saved in {folder}"
        )


def _matrix(results: dict[str, Any]) -> list[list[str]]:
    lines = [["after", *results["domains"], "pooled"]]
    for step in results["steps"]:
        cells = [f"{step['per_domain'][name]:.2f}" if name in step["per_domain"] else "" for name in results["domains"]]
        lines.append([step["domain"], *cells, f"{step['pooled_accuracy']:.2f}"])
    return lines


def _target_table(results: dict[str, Any]) -> list[list[str]]:
    accuracy = "no labels" if results["target_accuracy"] is None else f"{results['target_accuracy']:.2f}"
    return [["method", "target", "last-round accuracy (%)"], [results["method"], results["target"], accuracy]]
