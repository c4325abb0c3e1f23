"""`fedshift sweep`, `report` and `export`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedshift.commands import options
from fedshift.commands.options import text
from fedshift.common.storage.files import Output, first_bytes
from fedshift.launch.exits import interrupt_on_signals, reports_errors


class Format(StrEnum):
    terminal = "terminal"
    markdown = "markdown"
    csv = "csv"
    latex = "latex"


@reports_errors
def sweep(
    file: Annotated[Path, typer.Argument(metavar="SWEEP.toml")],
    out: Annotated[Path, text("DIR", "The folder for the runs and their logs.")],
    data: Annotated[str | None, text("PATH", "The images, in place of the file's own path.")] = None,
    assignments: options.Assignments = None,
    jobs: Annotated[int, typer.Option(metavar="N", min=1, help="Runs at once; best with engine=inline.")] = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file, and list its runs.")] = False,
) -> int:
    """Make many runs. Run it again to skip the finished ones and resume the rest."""
    from fedshift.experiments.sweep import read_sweep, run_sweep, state_of

    overrides = options.request_of(None, assignments, None, False, data=data).layers[-1]
    cells = read_sweep(file.expanduser().absolute(), overrides)
    out = out.expanduser().absolute()
    if dry_run:
        print("\n".join(f"{state_of(cell, out / cell.name):<9}{cell.name}" for cell in cells))
        return 0
    interrupt_on_signals()
    try:
        failed = run_sweep(cells, out, jobs, lambda line: print(line, flush=True))
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        return 130
    print(f"{len(cells) - len(failed)} of {len(cells)} runs are finished. See them with `fedshift report`.")
    return 1 if failed else 0


@reports_errors
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders that hold them.")],
    form: Annotated[Format, typer.Option("--format", help="How to print the tables.")] = Format.terminal,
    html: Annotated[Path | None, text("FILE", "Also write a page with figures.")] = None,
    inspect: Annotated[int, typer.Option(metavar="N", min=0, help="Rows per table that get t-SNE, best first.")] = 2,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Let t-SNE run the code that runs name.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print tables of mean ± standard deviation over seeds."""
    from fedshift.report import tables
    from fedshift.report.groups import collect

    page = Output(html, "--html", _is_a_report) if html else None
    if page:
        options.prepare_device(device)
    benchmarks, notes = collect(folders)
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)
    made = list(map(tables.table_of, benchmarks))
    if form == Format.csv:
        print(tables.as_csv(made), end="")
    else:
        show = {"terminal": tables.as_text, "markdown": tables.as_markdown, "latex": tables.as_latex}[form]
        print("\n".join(map(show, made)), end="")
    if page:
        from fedshift.report.page import as_page

        page.write(as_page(benchmarks, notes, inspect, device, trust_code).encode(errors="replace"))
        print(f"Wrote {html}", file=sys.stderr)


def _is_a_report(path: Path) -> bool:
    return b"<title>fedshift report</title>" in first_bytes(path, 1000)


@reports_errors
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run.")],
    onnx: Annotated[Path | None, text("FILE", "Write the model as ONNX.")] = None,
    folder: Annotated[Path | None, text("DIR", "Write a folder with only what may be handed on.")] = None,
    with_summary: Annotated[
        bool, typer.Option("--with-summary", help="Put the sums of the training images' features in that folder.")
    ] = False,
    site: options.Site = None,
    device: options.Device = "cpu",
) -> None:
    """Write a run's final model as ONNX, or as a folder for others."""
    from fedshift.common.errors import UserError
    from fedshift.model.export_folder import export_folder
    from fedshift.model.export_onnx import export_onnx

    if not (onnx or folder):
        raise UserError("Say what to write, with --onnx FILE or --folder DIR.")
    if folder:
        print(f"Wrote {folder}, with {', '.join(export_folder(run, folder, site, with_summary))}.")
    if onnx:
        options.prepare_device(device)
        difference = export_onnx(run, onnx, device, site)
        print(f"Wrote {onnx}. Under onnxruntime, its probabilities differ by at most {difference:.1g}.")
