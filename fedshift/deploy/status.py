"""What `fedshift deploy status` shows: the sites, and the runs that are under way."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedshift.common.record.standing import STANDING_FILE, Standing
from fedshift.deploy.control import Submission, control, unfinished


def read_status(bundle: Path) -> dict[str, Any]:
    with control(bundle) as client:
        nodes = sorted(client.nodes(), key=lambda node: node.name)
        runs = unfinished(client)
    sites = {node.name: "never connected" if node.status == "registered" else node.status for node in nodes}
    return {"sites": sites, "runs": [_run_status(run) for run in runs]}


def as_lines(status: dict[str, Any]) -> list[str]:
    """Every line has two fields with a tab between them. A site's own line comes first, and starts with its name."""
    lines = [f"{name}\t{state}" for name, state in status["sites"].items()]
    for run in status["runs"]:
        lines.append(f"run {run['folder']}\t{run['stands']}")
        lines += [f"  {name}\t{doing}" for name, doing in run["sites"].items()]
    return lines


def _run_status(run: Submission) -> dict[str, Any]:
    status = {"folder": str(run.folder or run.id), "stands": "starting", "sites": {}}
    if run.scratch is None:
        return status | {"stands": "not a run of fedshift"}
    with suppress(OSError):
        standing = Standing.model_validate_json((run.scratch / STANDING_FILE).read_bytes())
        age = time.time() - standing.written
        stale = f"; the server's last word was {age:.0f} s ago" if standing.sites and age > 10 else ""
        return status | {"stands": standing.describe() + stale, "sites": standing.sites}
    return status
