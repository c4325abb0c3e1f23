"""The arguments that several commands share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fedshift.common.config.reading import FileSettings
    from fedshift.common.config.request import Request


def text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


ConfigFile = Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]", help="Settings; flags override it.")]
Method = Annotated[str | None, text("M", "See `fedshift methods`; or my_file.py:MyMethod.")]
Scenario = Annotated[str | None, text("NAME", "cross-silo, incremental or adaptation; by default the method's own.")]
HoldOut = Annotated[str | None, text("SITE", "A site that never trains, and is scored on all its images.")]
Preset = Annotated[str | None, text("P", "cpu (the default) or paper.")]
Domains = Annotated[str | None, text("a,b,c", "Which domains to use, in order.")]
Seed = Annotated[int | None, text("N", "Decides the clients, batches and weights; 0 by default.")]
Out = Annotated[Path | None, text("DIR", "The run folder; by default a new one under runs/.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other setting. May be repeated.")
]
FileAssignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="How to read files, such as ignore=*_mask*.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out from its checkpoint.")]
Device = Annotated[str, text("auto|cpu|cuda", "Where to compute; auto takes a GPU that works.")]
Site = Annotated[str | None, text("NAME", "The site whose own head, or own weights, to use.")]
InitFrom = Annotated[str | None, text("RUN", "Teach new domains to this finished run.")]


def prepare_device(wanted: str) -> None:
    """For a command that computes in its own process: refuse a device that is not there, and keep to the CPU quota."""
    import torch

    from fedshift.common.machine import cores
    from fedshift.common.training.devices import device_warning, pick_device

    pick_device(wanted)
    if warning := device_warning(wanted):
        print(f"Warning: {warning}", file=sys.stderr)
    torch.set_num_threads(min(torch.get_num_threads(), cores()))


def file_settings(assignments: list[str] | None, **flags: Any) -> "FileSettings":
    from fedshift.common.config.reading import FileSettings
    from fedshift.common.config.request import parse_assignments
    from fedshift.common.config.validation import validate

    return validate(FileSettings, flags | parse_assignments(assignments or []))


def request_of(
    config: Path | None, assignments: list[str] | None, out: Path | None, resume: bool, **flags: Any
) -> "Request":
    from fedshift.common.config.request import gather, parse_assignments

    given = {key: value for key, value in flags.items() if value is not None}
    return gather(config, parse_assignments(assignments or []) | given, out, resume)
