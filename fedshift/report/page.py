"""The report as one HTML file that loads nothing else. page.html lays it out."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from fedshift.common.errors import UserError
from fedshift.common.evaluation.verdict import CAPTION, scores_table, warnings_about
from fedshift.report import figures
from fedshift.report.groups import Benchmark, ReportRow
from fedshift.report.model_record import ModelRecord
from fedshift.report.tables import Table, table_of

_OF_BENCHMARKS = {
    "Learning curves": figures.learning_curves,
    "Task by domain": figures.heat_maps,
    "Spread by domain": figures.box_plots,
    "Accuracy against bytes sent": figures.traffic,
}
_DPI = 144


class _Picture(NamedTuple):
    title: str
    caption: str
    width: int
    content: str  # a PNG file in base64


class _Run(NamedTuple):
    name: str
    scores: list[list[str]]
    remarks: list[str]
    record: list[str]


@dataclass
class _Section:
    table: Table
    runs: list[_Run]
    pictures: list[_Picture] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def draw(self, title: str, draw: Callable[[Any], Figure | None], subject: Any) -> None:
        """The function's docstring is the caption."""
        if (figure := draw(subject)) is None:
            return
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=_DPI)
        content = base64.b64encode(file.getvalue()).decode()
        self.pictures.append(_Picture(title, draw.__doc__ or "", round(100 * figure.get_figwidth()), content))


def as_page(
    benchmarks: list[Benchmark], notes: list[str], inspected: int, device: str = "auto", trust_code: bool = False
) -> str:
    """The first run of each of a benchmark's `inspected` best rows is also looked at through its images."""
    with rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the name in full.
        sections = [_section(benchmark, inspected, device, trust_code) for benchmark in benchmarks]
    templates = Environment(
        loader=PackageLoader("fedshift.report", ""), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    return templates.get_template("page.html").render(notes=notes, sections=sections)


def _section(benchmark: Benchmark, inspected: int, device: str, trust_code: bool) -> _Section:
    section = _Section(table_of(benchmark), [_first_run(row) for row in benchmark.groups])
    for title, draw in _OF_BENCHMARKS.items():
        section.draw(title, draw, benchmark)
    for row in benchmark.best(inspected):
        _add_inspection(section, row, device, trust_code)
    return section


def _first_run(row: ReportRow) -> _Run:
    record = ModelRecord.of(row.first.run.folder).describe()[:-1]
    if (evaluation := row.first.results.evaluation) is None:
        return _Run(row.name_of_first, [], [], record)
    captions = [CAPTION]
    if row.first.results.site_heads:
        captions.append("Each site is scored with its own head. The confusion matrix is that of the shared model.")
    return _Run(row.name_of_first, scores_table(evaluation), [*captions, *warnings_about(evaluation)], record)


def _add_inspection(section: _Section, row: ReportRow, device: str, trust_code: bool) -> None:
    from fedshift.report.inspection import inspect

    try:
        inspection = inspect(row.first, device, trust_code)
    except UserError as error:
        section.remarks.append(f"No confusion matrix or t-SNE for {row.name_of_first}: {error}")
        return
    section.draw(f"Confusion matrix: {row.name_of_first}", figures.confusion, inspection)
    section.draw(f"t-SNE: {row.name_of_first}", figures.embeddings, inspection)
