"""The runs that a server has had, and stopping one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.common.results.results_file import mark_ended, read_results
from fedshift.deploy.operator.submissions import STOPPED, Submission, control, submissions


def read_history(bundle: Path) -> list[dict[str, Any]]:
    """Oldest first. A resume is a submission of its own, and only a folder's last can still be read there."""
    with control(bundle) as client:
        runs = submissions(client)
    last = {run.folder: run for run in runs}
    return [_entry(run, is_last=last[run.folder] is run) for run in runs]


def _entry(run: Submission, is_last: bool) -> dict[str, Any]:
    entry = {
        "submitted": f"{run.submitted:%Y-%m-%d %H:%M:%S}",
        "folder": str(run.folder or run.id),
        "method": run.method,
    }
    if not run.is_finished:
        return entry | {"status": "running"}
    if not is_last:
        return entry | {"status": "ended, and submitted again"}
    with suppress(UserError):
        results = read_results(run.folder or Path(str(run.id)))
        return entry | {key: results[key] for key in ("method", "status")}
    return entry | {"status": "never began, or its folder is gone"}


def stop(bundle: Path, folder: Path | None) -> Path | None:
    """Stop the run in `folder`, or the only one that is under way, and return its folder."""
    with control(bundle) as client:
        running = [run for run in submissions(client) if not run.is_finished]
        chosen = [run for run in running if folder is None or (run.folder and run.folder.resolve() == folder.resolve())]
        if len(chosen) != 1:
            others = f" Name one of: {', '.join(str(run.folder) for run in running)}." if running else ""
            raise UserError(f"{'More than one run is' if chosen else 'No such run is'} under way.{others}")
        (run,) = chosen
        if run.scratch:
            with suppress(OSError):  # The command that follows the run may have gone.
                (run.scratch / "outcome").write_text(STOPPED)
        client.stop(run.id)
    if run.folder:
        mark_ended(run.folder, "stopped", "the operator stopped it")
    return run.folder
