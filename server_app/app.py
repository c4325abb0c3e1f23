"""The ServerApp that `flwr run` and `fedshift deploy run` start."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedshift.common.config.request import Request, from_run_config
from fedshift.common.config.resolve import plan
from fedshift.common.errors import DiskFullError, RunError, UserError
from fedshift.common.evaluation.verdict import scores_table, warnings_about
from fedshift.common.flower.busy import make_patient
from fedshift.common.flower.runtime import app_folder, is_simulated, on_exit
from fedshift.common.results.results_file import Results, flaws, load_results
from fedshift.common.text import aligned
from fedshift.server_app.reporting.failure import FailureReport
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.reporting.submitted import SubmittedObserver
from fedshift.server_app.run import ask_if_tiny, serve
from fedshift.server_app.sites.supernodes import for_supernodes
from fedshift.strategies import find_method


def build_app() -> ServerApp:
    built = ServerApp()
    built.main()(main)
    return built


def main(grid: Grid, context: Context) -> None:
    torch.set_num_threads(1)  # as under `fedshift run`: a solve rounds differently on more threads
    make_patient(grid)
    if submitted := context.run_config.get("request"):
        _serve_deploy_run(grid, Request.from_json(str(submitted)), Path(str(context.run_config["outcome"])))
    else:
        _serve_flwr_run(grid, context.run_config)


def _serve_deploy_run(grid: Grid, request: Request, outcome: Path) -> None:
    """Flower has no channel for an outcome, and would print a traceback. `deploy run` reads that file."""
    observer = SubmittedObserver(outcome.parent)
    try:
        job = plan(request, find_method, partial(ask_if_tiny, grid, observer))
        serve(grid, job, observer)
    except (UserError, RunError, DiskFullError) as error:
        outcome.write_text(f"{2 if isinstance(error, UserError) else 1} {error}")
        return
    results = load_results(job.out)
    observer.say(f"Completed.  {job.config.scenario.sum_up(results)}".strip())
    _warn_of_flaws(results, observer)
    outcome.write_text("0")


def _serve_flwr_run(grid: Grid, run_config: Mapping[str, Any]) -> None:
    observer = Observer()
    out = Path(str(run_config["out"])).expanduser().absolute() if run_config.get("out") else None
    failure = FailureReport(out, run_config.get("resume") in (True, "true"), observer)
    on_exit(partial(failure.write, "stopped", "Flower has ended the run; its log says why."))
    observer.say(f"Relative paths start from {Path.cwd()}.")
    try:
        request = from_run_config(run_config, app_folder())
        if not is_simulated(grid):
            request = for_supernodes(grid, request, observer)
        job = plan(request, find_method, partial(ask_if_tiny, grid, observer))
        failure.out = job.out
        serve(grid, job, observer)
    except Exception as error:
        failure.write("failed", str(error) or repr(error))
        raise
    results = load_results(job.out)
    observer.say(f"Completed.  {job.config.scenario.sum_up(results)}".strip())
    if results.evaluation:
        for line in aligned(scores_table(results.evaluation)):
            observer.say(line)
        for warning in warnings_about(results.evaluation):
            observer.warn(warning)
    for line in results.privacy["statement"]:
        observer.say(line)
    _warn_of_flaws(results, observer)


def _warn_of_flaws(results: Results, observer: Observer) -> None:
    for flaw in flaws([results]):
        observer.warn(f"These figures have {flaw}.")


app = build_app()
