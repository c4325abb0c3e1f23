"""The ServerApp that `flwr run` starts."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedshift.common.config.request import from_run_config
from fedshift.common.config.resolve import plan
from fedshift.server_app.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    job = plan(from_run_config(context.run_config, Path(__file__).parent.parent), find_method)
    observer = Observer()
    results = serve(grid, job, observer)
    figures = [key for key in ("avg", "last", "forgetting", "target_accuracy") if results.get(key) is not None]
    observer.say("  ".join(["Completed.", *(f"{key} {results[key]:.2f}" for key in figures)]))
