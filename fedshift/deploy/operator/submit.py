"""Submitting a run to the SuperLink on this machine, and following it to its end."""

import shlex
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedshift.common.config.request import Request
from fedshift.common.config.resolve import plan
from fedshift.common.config.settings import Settings
from fedshift.common.errors import RunError, UserError
from fedshift.common.plugins.references import file_of
from fedshift.common.results.results_file import mark_ended
from fedshift.common.storage.run_folder import RunFolder
from fedshift.deploy.operator.submissions import STOPPED, control
from fedshift.deploy.server.registry import members
from fedshift.deploy.site.run_code import SHIMS
from fedshift.launch.console import ConsoleObserver
from fedshift.strategies import find_method


def submit(bundle: Path, request: Request) -> None:
    sites = {} if request.get("sites") else {"sites": list(members(bundle))}
    request = replace(request, layers=[*request.layers, sites | {"engine": "deployment"}])
    job = plan(request, find_method)  # Bad settings are told here, at once.
    if unknown := [name for name in job.config.settings.sites if name not in members(bundle) and not job.resume]:
        raise UserError(f"There is no site '{unknown[0]}'. Choose from: {', '.join(members(bundle))}.")
    if not job.resume:
        RunFolder(job.out).require_unused()
    with control(bundle) as client, _scratch_beside(job.out) as scratch:
        outcome = Path(scratch, "outcome")
        config = {"request": replace(request, out=job.out).to_json(), "outcome": str(outcome)}
        run = client.start(_app_files(job.config.settings), config)
        try:
            for part in client.log(run):
                print(part, end="", flush=True)
        except KeyboardInterrupt:
            with suppress(Exception):
                client.stop(run)
            mark_ended(job.out, "stopped", "interrupted")
            outcome.write_text(STOPPED)
        if not outcome.exists():
            raise RunError("The run crashed; see its log.")
        status, _, reason = outcome.read_text().partition(" ")
    if status == STOPPED:
        resume = shlex.join(["fedshift", "deploy", "run", "--resume", "--out", str(job.out)])
        print(f"\nStopped. To go on: {resume}", file=sys.stderr)
        raise SystemExit(int(STOPPED))
    if status != "0":
        raise UserError(reason) if status == "2" else RunError(reason)
    ConsoleObserver(None, lambda folder: None).conclude(job.out)


def _scratch_beside(out: Path) -> tempfile.TemporaryDirectory[str]:
    """The ServerApp may be in another container, but it can write wherever the run folder goes."""
    out.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".fedshift-", dir=out.parent)


def _app_files(settings: Settings) -> dict[str, bytes]:
    files = dict(SHIMS)
    named = {file_of(settings.method), file_of(settings.backbone)}
    for file in map(Path, filter(None, named)):
        if not file.is_file():
            raise UserError(f"{file} does not exist.")
        if file.name in files:
            raise UserError(f"Two files of this run are called {file.name}. Rename one.")
        files[file.name] = file.read_bytes()
    return files
