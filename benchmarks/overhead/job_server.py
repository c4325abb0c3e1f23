"""Stock Flower's FedAvg. It writes the time at which each round ended."""

import json
import time
from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from job_client import network

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    ends: list[float] = []
    FedAvg(fraction_evaluate=0.0).start(
        grid,
        ArrayRecord(network().state_dict()),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=lambda number, arrays: ends.append(time.monotonic()),
    )
    Path(str(context.run_config["times"])).write_text(json.dumps(ends[1:]))
