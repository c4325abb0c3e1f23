"""What `fedshift run` does under any engine: check everything, run, and show the results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from fedshift.common.config.request import Request
from fedshift.common.config.resolve import Job, plan
from fedshift.common.config.settings import is_pretrained
from fedshift.common.errors import UserError
from fedshift.common.models.pretrained import locate
from fedshift.common.plugins.references import file_of
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.training.devices import device_warning, precision_warning
from fedshift.datasets.partition.tiny_images import are_tiny
from fedshift.launch.console import ConsoleObserver
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

Engine = Callable[[Job, Observer], dict[str, Any]]


def run_inline(job: Job, observer: Observer) -> dict[str, Any]:
    return serve(InlineGrid(), job, observer)


def execute(
    request: Request,
    engine: Engine,
    output: TextIO | None = None,
    on_start: Callable[[Path], object] = lambda folder: None,
) -> Job:
    job = plan(request, find_method, are_tiny)
    if job.config.settings.deployed:
        raise UserError(
            "These settings are for real sites. Use `fedshift deploy run`, or add --engine processes and --data."
        )
    if not job.resume:
        RunFolder(job.out).require_unused()
    with ConsoleObserver(output, on_start) as observer:
        # The workers would find the same faults, but only after the engine has started.
        if is_pretrained(backbone := job.config.settings.backbone) and not file_of(backbone):
            locate(backbone)
        if warning := device_warning(job.config.settings.device):  # Ray hides an unusable GPU from its workers.
            observer.warn(warning)
        if warning := precision_warning(job.config.settings.precision, job.config.settings.device):
            observer.warn(warning)
        observer.say("Reading the images.")
        engine(job, observer)
    observer.conclude(job.out)
    return job
