"""What `fedshift deploy status` shows: the sites, and the runs that are under way."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedshift.common.protocol.run_status import STATUS_FILE, RunStatus
from fedshift.deploy.operator.submissions import Submission, control, submissions
from fedshift.deploy.server.registry import members


def read_status(bundle: Path) -> dict[str, Any]:
    with control(bundle) as client:
        states = {node.name: node.status for node in client.nodes() if node.status != "registered"}
        runs = [run for run in submissions(client) if not run.is_finished]
    sites = {name: states.get(name, "never connected") for name in sorted(members(bundle))}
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
        run_status = RunStatus.model_validate_json((run.scratch / STATUS_FILE).read_bytes())
        age = time.time() - run_status.written
        stale = f"; the server's last word was {age:.0f} s ago" if run_status.sites and age > 10 else ""
        return status | {"stands": run_status.describe() + stale, "sites": run_status.sites}
    return status
