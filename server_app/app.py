"""The ServerApp that `flwr run` and `fedshift deploy run` start."""

from functools import partial
from pathlib import Path

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedshift.common.config.request import Request, from_run_config
from fedshift.common.config.resolve import plan
from fedshift.common.errors import DiskFullError, RunError, UserError
from fedshift.common.evaluation.verdict import scores_table, warnings_about
from fedshift.common.flower.busy import make_patient
from fedshift.common.results.results_file import flaws, load_results
from fedshift.common.text import aligned
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.reporting.submitted import SubmittedObserver
from fedshift.server_app.run import ask_if_tiny, serve
from fedshift.strategies import find_method

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.set_num_threads(1)  # as under `fedshift run`: a solve rounds differently on more threads
    make_patient(grid)
    submitted = context.run_config.get("request")
    outcome = Path(str(context.run_config.get("outcome")))
    observer = SubmittedObserver(outcome.parent) if submitted else Observer()
    try:
        folder = Path(__file__).parent.parent
        request = Request.from_json(str(submitted)) if submitted else from_run_config(context.run_config, folder)
        job = plan(request, find_method, partial(ask_if_tiny, grid, observer))
        serve(grid, job, observer)
    except (UserError, RunError, DiskFullError) as error:
        if not submitted:
            raise
        # Flower has no channel for an outcome, and would print a traceback. `deploy run` reads this file.
        outcome.write_text(f"{2 if isinstance(error, UserError) else 1} {error}")
        return
    results = load_results(job.out)
    observer.say(f"Completed.  {job.config.scenario.sum_up(results)}".strip())
    if results.evaluation and not submitted:  # `deploy run` prints these itself.
        for line in aligned(scores_table(results.evaluation)):
            observer.say(line)
        for warning in warnings_about(results.evaluation):
            observer.warn(warning)
    if not submitted:
        for line in results.privacy["statement"]:
            observer.say(line)
    for flaw in flaws([results]):
        observer.warn(f"These figures have {flaw}.")
    if submitted:
        outcome.write_text("0")
