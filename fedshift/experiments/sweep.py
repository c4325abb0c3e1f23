"""Many runs from one TOML file. docs/guides/experiments.md describes it."""

import hashlib
import itertools
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import BaseFileLock, FileLock, Timeout

from fedshift.common.config.options import dashed
from fedshift.common.config.request import (
    CONFIG_FILE,
    WRITTEN_BY,
    Request,
    gather,
    normalise,
    read_config,
    read_run_config,
)
from fedshift.common.config.resolve import plan
from fedshift.common.config.stored import refuse_changes
from fedshift.common.errors import RunError, UserError
from fedshift.common.method import Method
from fedshift.common.results.results_file import RESULTS_FILE, flaws, load_results, read_results
from fedshift.common.scenarios import find_scenario
from fedshift.common.storage.files import read_json, write_json
from fedshift.common.storage.formats import SWEEP_CELL
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.text import shown_lines
from fedshift.common.version import VERSION
from fedshift.datasets.partition.simulated_data import roster_of
from fedshift.datasets.partition.tiny_images import are_tiny
from fedshift.launch.sessions import pausing_on_ctrl_z
from fedshift.launch.supervisor import Supervisor
from fedshift.strategies import find_method

_ONLY_OF_TRAINING = {"seed", "rounds", "local_epochs", "lr", "precision"}  # One check of the data serves all values.


@dataclass(frozen=True)
class Cell:
    name: str
    settings: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)  # the sweep's own, for a run that has not begun

    @property
    def keys(self) -> set[str]:
        return {*self.settings, *map(dashed, self.settings.get("options", {}))}


class Shard(NamedTuple):
    """One of several parts of a sweep, which may run on as many machines."""

    number: int = 1
    among: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UserError(f"--shard needs I/N, with I from 1 to N, as in 2/8. It was given '{text}'.")
        return cls(int(match[1]), int(match[2]))

    def of(self, cells: list[Cell]) -> list[Cell]:
        return cells[self.number - 1 :: self.among]


WHOLE = Shard()


def read_sweep(path: Path, overrides: dict[str, Any]) -> list[Cell]:
    """Every run of the file, with its settings checked. A name depends only on the run's own varied settings."""
    shared = read_config(path)
    grid = shared.pop("grid", {})
    cases = shared.pop("cases", [{}])
    if not (isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
        raise UserError(f"In {path}, write each case under a heading [[cases]].")
    cells: dict[str, Cell] = {}
    methods: dict[str, type[Method]] = {}
    for case in cases:
        tables = grid, case.pop("grid", {})
        if not all(isinstance(table, dict) for table in tables):
            raise UserError(f"In {path}, 'grid' must be a table of lists.")
        axes = {key: values for key, values in tables[0].items() if key not in case} | tables[1]
        if bad := [key for key, values in axes.items() if not (isinstance(values, list) and values)]:
            raise UserError(f"In {path}, the grid's '{bad[0]}' must be a list of the values to try.")
        for values in itertools.product(*axes.values()):
            varied = case | dict(zip(axes, values, strict=True))
            if clash := overrides.keys() & normalise(varied, path.parent).keys():
                raise UserError(f"{path} varies '{min(clash)}', so it cannot be set for every run.")
            cell = Cell(_name(varied), shared | normalise(varied, path.parent) | overrides)
            if cells.setdefault(cell.name, cell) != cell:
                raise UserError(f"In {path}, two different runs would both be named {cell.name}.")
            try:
                methods[cell.name] = plan(Request([cell.settings]), find_method).config.method
            except UserError as error:
                raise UserError(f"In {path}, the run {cell.name}: {error}") from None
    return _in_one_precision(list(cells.values()), methods)


def _in_one_precision(cells: list[Cell], methods: dict[str, type[Method]]) -> list[Cell]:
    """Methods that are compared should round alike. So if one does not take mixed precision by default, none does."""
    left_open = [methods[cell.name] for cell in cells if "precision" not in cell.settings]
    if all(method.mixed_precision or method.server.closed_form for method in left_open):
        return cells
    return [replace(cell, defaults={"precision": "fp32"}) for cell in cells]


def _name(varied: dict[str, Any]) -> str:
    words = []
    for key in sorted(varied, key=lambda key: (key != "dataset", key != "method", key == "seed", key)):
        text = _as_text(varied[key])
        if not re.fullmatch(r"[\w][\w.,+-]{0,40}", text):
            digest = hashlib.sha256(text.encode()).hexdigest()[:6]
            text = f"{re.sub(r'[^A-Za-z0-9]+', '-', text)[-20:].strip('-')}-{digest}"
        words.append(text if key in ("dataset", "method") else f"{key}={text}")
    return "_".join(words) or "run"


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def state_of(cell: Cell, folder: Path) -> str:
    """`new`, `broken` or `finished`. It raises if the folder holds a run with other settings.

    What the cell leaves to the defaults stays as the run stored it, unless the cell used to set it.
    """
    if not (folder / CONFIG_FILE).exists():
        return "new"
    table = read_run_config(folder)
    stored = plan(Request([table, cell.settings], folder, resume=True), find_method).config
    fresh = plan(Request([cell.settings]), find_method, are_tiny).config
    if _keys_file(folder).exists():
        refuse_changes(stored, fresh, among=set(read_json(_keys_file(folder), SWEEP_CELL)["keys"]) - cell.keys)
    elif table.get(WRITTEN_BY) == VERSION:  # Another command has made this run, and with the same defaults.
        refuse_changes(stored, fresh, among={*fresh.as_table(), *fresh.as_table()["options"]})
    is_finished = (folder / RESULTS_FILE).exists() and read_results(folder)["status"] == "completed"
    return "finished" if is_finished else "broken"


def check_sweep(cells: list[Cell], out: Path) -> Iterator[tuple[Cell, str, str]]:
    """Each run with its state, or with `refused` and the reason. The images are read as a run would read them."""
    faults: dict[str, str] = {}
    for cell in cells:
        try:
            state = state_of(cell, out / cell.name)
            fault = "" if state == "finished" else _fault_in_the_data(cell, out / cell.name, state, faults)
        except UserError as error:
            fault = str(error)
        yield cell, "refused" if fault else state, fault


def _fault_in_the_data(cell: Cell, folder: Path, state: str, known: dict[str, str]) -> str:
    settings = plan(_request(cell, folder, state), find_method, are_tiny).config.settings
    listing = None if state == "new" else RunFolder(folder).listing
    key = f"{settings.model_dump(exclude=_ONLY_OF_TRAINING)} {listing}"
    if key not in known:
        try:
            roster_of(settings, listing)
            known[key] = ""
        except UserError as error:
            known[key] = str(error)
    return known[key]


def _request(cell: Cell, folder: Path, state: str) -> Request:
    settings = cell.defaults | cell.settings if state == "new" else cell.settings
    return gather(None, settings, folder, resume=state == "broken")


def note_keys(cell: Cell, folder: Path) -> None:
    """Before a run starts. Its config will not tell which settings were chosen, and which were defaults."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    write_json(_keys_file(folder), SWEEP_CELL, {"keys": sorted(cell.keys)})


def _keys_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.json")


def run_sweep(cells: list[Cell], out: Path, jobs: int, say: Callable[[str], None], shard: Shard = WHOLE) -> list[str]:
    """Make the shard's runs, and return the names of those that failed. Each has a log beside its folder."""
    cells = shard.of(cells)
    out.mkdir(parents=True, exist_ok=True)
    waiting = deque(cells)
    failed = []
    ended = itertools.count(1)
    running: dict[str, Supervisor] = {}
    claims = {cell.name: FileLock(out / f".{cell.name}.lock", timeout=0) for cell in cells}  # Shards may overlap.

    def report(name: str, outcome: str) -> None:
        claims[name].release()
        say(f"[{next(ended)}/{len(cells)}] {name}: {outcome}")

    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(out / f".sweep-{shard.number}-of-{shard.among}.lock", timeout=0))
        except Timeout:
            raise UserError(f"Another sweep is using {out}.") from None
        for claim in claims.values():
            stack.callback(claim.release)
        stack.enter_context(pausing_on_ctrl_z())
        idle = [stack.enter_context(closing(Supervisor())) for _ in range(min(jobs, len(cells)))]
        while waiting or running:
            if waiting and idle:
                cell = waiting.popleft()
                try:
                    _claim(claims[cell.name])
                    state = state_of(cell, out / cell.name)
                except UserError as error:
                    failed.append(cell.name)
                    report(cell.name, f"left as it is. {error}")
                    continue
                if state == "finished":
                    report(cell.name, "finished before")
                    continue
                note_keys(cell, out / cell.name)
                running[cell.name] = idle.pop()
                running[cell.name].start(_request(cell, out / cell.name, state), out / f"{cell.name}.log")
                continue
            time.sleep(0.02)
            for name in [name for name, supervisor in running.items() if supervisor.has_ended()]:
                if _has_failed(running[name], out / f"{name}.log"):
                    failed.append(name)
                    report(name, f"failed; see {out / name}.log")
                else:
                    results = load_results(out / name)
                    outcome = find_scenario(results.scenario).sum_up(results) or "finished"
                    report(name, "; ".join([outcome, *flaws([results])]))
                idle.append(running.pop(name))
    return failed


def _claim(run: BaseFileLock) -> None:
    try:
        run.acquire()
    except Timeout:
        raise UserError("Another sweep is making it.") from None


def _has_failed(supervisor: Supervisor, log: Path) -> bool:
    """If so, the log ends with the reason."""
    try:
        supervisor.wait()
    except (UserError, RunError) as error:
        with log.open("a", encoding="utf-8") as file:
            print(f"Error: {shown_lines(error)}", file=file)
        return True
    return False
