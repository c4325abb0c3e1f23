"""The report as one HTML file that loads nothing else."""

import base64
import io
import warnings
from collections.abc import Callable
from html import escape
from statistics import fmean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from fedshift.common.errors import UserError
from fedshift.common.evaluation.verdict import CAPTION, scores_table, warnings_about
from fedshift.report import figures
from fedshift.report.groups import Benchmark, Record, ReportRow
from fedshift.report.model_record import ModelRecord
from fedshift.report.tables import as_html, table_of

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fedshift report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: white }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 3rem; border-top: 1px solid #ccd; padding-top: 1rem; overflow-wrap: anywhere }
h3 { margin: 1.8rem 0 0 } p { color: #556; margin: .3rem 0 .6rem } img { max-width: 100% }
pre { white-space: pre-wrap } .wide { overflow-x: auto } table { border-collapse: collapse }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top; border-bottom: 1px solid #dde }
td:not(:last-child), .n { white-space: nowrap } .n { text-align: right; font-variant-numeric: tabular-nums }
</style>
<h1>fedshift report</h1>
"""
_OF_BENCHMARKS = {
    "Learning curves": figures.learning_curves,
    "Task by domain": figures.heat_maps,
    "Spread by domain": figures.box_plots,
    "Accuracy against bytes sent": figures.traffic,
}
_DPI = 144


def as_page(
    benchmarks: list[Benchmark], notes: list[str], inspected: int, device: str = "auto", trust_code: bool = False
) -> str:
    """The first run of each of a benchmark's `inspected` best rows is also looked at through its images."""
    parts = [_HEAD, *(f"<p>{escape(note)}</p>" for note in notes)]
    if len(benchmarks) > 1:
        parts += ["<ul>", *(f'<li><a href="#b{n}">{escape(b.title)}</a>' for n, b in enumerate(benchmarks)), "</ul>"]
    with rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the name in full.
        for number, benchmark in enumerate(benchmarks):
            parts += [f'<h2 id="b{number}">{escape(benchmark.title)}</h2>', as_html(table_of(benchmark))]
            parts += [_scores(group) + _record(group) for group in benchmark.groups]
            parts += [_picture(title, draw, benchmark) for title, draw in _OF_BENCHMARKS.items()]
            best = sorted(benchmark.groups, key=_score, reverse=True)[:inspected]
            parts += [_inspection(group, device, trust_code) for group in best]
    return "\n".join(parts)


def _scores(group: ReportRow) -> str:
    """Of the row's first run."""
    record, evaluation = group.first, group.first.results.evaluation
    if evaluation is None:
        return ""
    header, *rows = scores_table(evaluation)
    lines = ["".join(f"<th>{escape(cell)}" for cell in header)]
    lines += ["".join(f"<td>{escape(cell)}" for cell in row) for row in rows]
    table = "".join(f"<tr>{line}" for line in lines)
    remarks = "".join(f"<p>{escape(remark)}</p>" for remark in (CAPTION, *warnings_about(evaluation)))
    return f"<h3>Final scores: {escape(_name(group, record))}</h3><div class=wide><table>{table}</table></div>{remarks}"


def _record(group: ReportRow) -> str:
    lines = "\n".join(ModelRecord.of(group.first.run.folder).describe()[:-1])
    title = f"The model's record: {_name(group, group.first)}"
    return f"<details><summary>{escape(title)}</summary><pre>{escape(lines)}</pre></details>"


def _name(group: ReportRow, record: Record) -> str:
    return f"{group.label}, seed {record.seed}" + (f", for {record.variant}" if record.variant else "")


def _score(group: ReportRow) -> float:
    return fmean(r.scenario.final_accuracy(r.results) or 0 for r in group.records)


def _inspection(group: ReportRow, device: str, trust_code: bool) -> str:
    from fedshift.report.inspection import inspect

    record = group.first
    name = _name(group, record)
    try:
        inspection = inspect(record, device, trust_code)
    except UserError as error:
        return f"<p>No confusion matrix or t-SNE for {escape(name)}: {escape(str(error))}</p>"
    drawn = {"Confusion matrix": figures.confusion, "t-SNE": figures.embeddings}
    return "".join(_picture(f"{title}: {name}", draw, inspection) for title, draw in drawn.items())


def _picture(title: str, draw: Callable[[Any], Figure | None], subject: Any) -> str:
    """The function's docstring is the caption."""
    if (figure := draw(subject)) is None:
        return ""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=_DPI)
    source = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    image = f'<img alt="{escape(title)}" width="{round(100 * figure.get_figwidth())}" src="{source}">'
    return f"<h3>{escape(title)}</h3><p>{escape(draw.__doc__ or '')}</p>{image}"
