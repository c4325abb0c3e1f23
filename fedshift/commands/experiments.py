"""`fedshift sweep`, `report` and `export`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedshift.commands import options
from fedshift.commands.options import text
from fedshift.common.storage.files import Output, first_bytes
from fedshift.common.text import shown_lines, some
from fedshift.launch.exits import interrupt_on_signals, reports_errors

if TYPE_CHECKING:
    from fedshift.experiments.sweep import Cell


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
    shard: Annotated[str, text("I/N", "Make only every Nth run, from the Ith. I counts from 1.")] = "1/1",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and the data, and list the runs.")] = False,
) -> int:
    """Make many runs. Run it again to skip the finished ones and resume the rest."""
    from fedshift.experiments.sweep import Shard, read_sweep, run_sweep

    part = Shard.parse(shard)
    overrides = options.request_of(None, assignments, None, False, data=data).layers[-1]
    cells = read_sweep(file.expanduser().absolute(), overrides)
    out = out.expanduser().absolute()
    if dry_run:
        return _list_runs(part.of(cells), out)
    interrupt_on_signals()
    try:
        failed = run_sweep(cells, out, jobs, lambda line: print(line, flush=True), part)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        return 130
    count = len(part.of(cells))
    whose = f" of shard {shard}" if part.among > 1 else ""
    print(f"{count - len(failed)} of {count} runs{whose} are finished. See them with `fedshift report`.")
    return 1 if failed else 0


def _list_runs(cells: "list[Cell]", out: Path) -> int:
    from fedshift.experiments.sweep import check_sweep

    refused: dict[str, list[str]] = {}
    for cell, state, fault in check_sweep(cells, out):
        print(f"{state:<9}{cell.name}", flush=True)
        if fault:
            refused.setdefault(fault, []).append(cell.name)
    for fault, names in refused.items():
        print(f"Error: {some(names, 2)}: {shown_lines(fault)}", file=sys.stderr)
    return 2 if refused else 0


@reports_errors
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, comparisons, or folders of them.")],
    form: Annotated[Format, typer.Option("--format", help="How to print the tables.")] = Format.terminal,
    against: Annotated[str | None, text("METHOD", "Add each row's paired difference from this method.")] = None,
    per_task: Annotated[bool, typer.Option("--per-task", help="Add the tables of each task and domain.")] = False,
    by_record: Annotated[bool, typer.Option("--bytes", help="Add a table of the bytes sent, by record.")] = False,
    figures: Annotated[Path | None, text("DIR", "Also write each figure as PDF and SVG.")] = None,
    html: Annotated[Path | None, text("FILE", "Also write a page with the finding, curves and a model card.")] = None,
    inspect: Annotated[int, typer.Option(metavar="N", min=0, help="Rows per table that get t-SNE, best first.")] = 2,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Let t-SNE run the code that runs name.")] = False,
    device: options.Device = "auto",
) -> None:
    """Print the tables of a run, a comparison or a sweep, and write its page."""
    from fedshift.report import tables
    from fedshift.report.contents import tables_of
    from fedshift.report.subjects import subjects_in

    page = Output(html, "--html", _is_a_report) if html else None
    if page or figures:
        options.prepare_device(device)
    subjects = subjects_in(folders)
    made, remarks = tables_of(subjects, against, per_task, by_record)
    _warn([*subjects.notes, *remarks])
    if form == Format.csv:
        print(tables.as_csv(made), end="")
    else:
        show = {"terminal": tables.as_text, "markdown": tables.as_markdown, "latex": tables.as_latex}[form]
        print("\n".join(map(show, made)), end="")
    if figures:
        from fedshift.report.figures.files import folders_for, write_figures

        for benchmark, folder in folders_for(subjects.benchmarks, figures):
            names, remarks = write_figures(benchmark, folder, inspect, device, trust_code)
            _warn(remarks)
            print(f"Wrote {folder}: {', '.join(names)}", file=sys.stderr)
    if page:
        from fedshift.report.page.benchmarks import Inspecting
        from fedshift.report.page.render import as_page

        page.write(as_page(subjects, against, Inspecting(inspect, device, trust_code)).encode(errors="replace"))
        print(f"Wrote {html}", file=sys.stderr)


def _warn(notes: list[str]) -> None:
    for note in notes:
        print(f"Warning: {shown_lines(note)}", file=sys.stderr)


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
    from fedshift.model.export.folder import export_folder
    from fedshift.model.export.onnx_file import export_onnx

    if not (onnx or folder):
        raise UserError("Say what to write, with --onnx FILE or --folder DIR.")
    if folder:
        print(f"Wrote {folder}, with {', '.join(export_folder(run, folder, site, with_summary))}.")
    if onnx:
        options.prepare_device(device)
        difference = export_onnx(run, onnx, device, site)
        print(f"Wrote {onnx}. Under onnxruntime, its probabilities differ by at most {difference:.1g}.")
