"""The section of a benchmark: one run, or the rows of a sweep."""

from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fedshift.common.errors import UserError
from fedshift.common.results.comparison import Gap, Gaps
from fedshift.common.text import counted
from fedshift.report import figures, site_tables
from fedshift.report.differences import Difference, rows_named
from fedshift.report.groups import Benchmark, ReportRow
from fedshift.report.page import models, panels
from fedshift.report.page.parts import Cells, Panel, Picture, Section
from fedshift.report.site_tables import NAMES
from fedshift.report.tables import Table, table_of

_OF_BENCHMARKS = {
    "Learning curves": figures.learning_curves,
    "Task by domain": figures.heat_maps,
    "Spread by domain": figures.box_plots,
    "Accuracy against bytes sent": figures.traffic,
}


class Inspecting(NamedTuple):
    """The first run of each of so many best `rows` is also looked at through its images."""

    rows: int
    device: str = "auto"
    trust_code: bool = False


def of_benchmark(benchmark: Benchmark, against: str | None, inspecting: Inspecting) -> Section:
    first, *others = benchmark.records
    section = _of_sweep(benchmark, against) if others else models.of_model(first, benchmark.title, benchmark.ranked_by)
    is_for_research = bool(others or benchmark.tasks or not first.scores)
    table = table_of(benchmark)
    if is_for_research and any(values for _, columns in table.rows for values in columns):
        place = len(section.panels) if first.scores else 0
        section.panels.insert(place, Panel("Accuracy", table.caption, [table.cells()]))
    section.panels += [_drawn(title, draw, benchmark) for title, draw in _OF_BENCHMARKS.items()]
    for row in benchmark.best(inspecting.rows if is_for_research else 0):
        _add_inspection(section, row, inspecting)
    return section


def _of_sweep(benchmark: Benchmark, against: str | None) -> Section:
    figure = benchmark.ranked_by
    best, *rest = ranking = benchmark.best(len(benchmark.groups))
    named = rows_named(benchmark, against) if against else []
    rival = next((row for row in ranking if row in named and row is not best), rest[0] if rest else None)
    by_site = site_tables.of_benchmark(benchmark)
    shown = [Panel("Scores by site", by_site.caption, [_without_repeats(by_site)] if by_site.rows else [])]
    if rival and not benchmark.mixes_data:
        caption = (
            f"{best.label} minus {rival.label}, paired by seed. With two seeds or more, a 95% t-interval covers the "
            "luck of the seed, but neither that of the images nor the choice of the best row."
        )
        shown.append(panels.gains("Each site's gain", caption, _paired(best, rival, figure), (figure, "auc")))
    shown += models.details(best.first, f"{best.name_of_first}.")
    return Section(benchmark.title, _finding(benchmark, best, rival), shown, models.missing_from(best.first))


def _without_repeats(table: Table) -> Cells:
    """The table of accuracies names the backbone and the preset too."""
    header, *rows = lines = table.cells()
    same = [header.index(name) for name in ("Backbone", "Preset")]
    dropped = [place for place in same if len({row[place] for row in rows}) == 1]
    return [[cell for place, cell in enumerate(line) if place not in dropped] for line in lines]


def _mean(row: ReportRow, figure: str) -> float | None:
    known = [value for record in row.records if (value := record.figure(figure)) is not None]
    return fmean(known) if known else None


def _finding(benchmark: Benchmark, best: ReportRow, rival: ReportRow | None) -> str:
    figure = benchmark.ranked_by
    if (mean := _mean(best, figure)) is None:
        return "These runs have not been scored on labelled images, so their accuracy is not known."
    reached = f"{mean:.1f}% {NAMES[figure]} over {counted(len(best.records), 'run')}"
    if rival is None or (theirs := _mean(rival, figure)) is None:
        return f"{best.label} averages {reached}."
    caveat = ", but the rows ran on different data" if benchmark.mixes_data else ""
    return f"{best.label} ranks first, with {reached}, against {theirs:.1f}% for {rival.label}{caveat}."


def _paired(ours: ReportRow, theirs: ReportRow, figure: str) -> dict[str, Gaps]:
    rivals = {(record.seed, site): each for record in theirs.records for site, each in record.scores.items()}
    gaps: dict[str, dict[str, list[float]]] = {}
    for record in ours.records:
        for site, scores in record.scores.items():
            for name in (figure, "auc") if (record.seed, site) in rivals else ():
                own, other = getattr(scores, name), getattr(rivals[record.seed, site], name)
                if own is not None and other is not None:
                    gaps.setdefault(site, {}).setdefault(name, []).append(own - other)
    return {
        site: {name: _as_gap(Difference(theirs.label, by_seed)) for name, by_seed in each.items()}
        for site, each in gaps.items()
    }


def _as_gap(difference: Difference) -> Gap:
    mean, margin = difference.mean, difference.margin
    return Gap(difference=mean, interval=None if margin is None else (mean - margin, mean + margin))


def _drawn(title: str, draw: Callable[[Any], Figure | None], subject: Any) -> Panel:
    """The function's docstring is the caption."""
    figure = draw(subject)
    return Panel(title, draw.__doc__ or "", pictures=[Picture.of(title, figure)] if figure else [])


def _add_inspection(section: Section, row: ReportRow, inspecting: Inspecting) -> None:
    from fedshift.report.inspection import inspect

    try:
        inspection = inspect(row.first, inspecting.device, inspecting.trust_code)
    except UserError as error:
        section.remarks.append(f"No t-SNE for {row.name_of_first}: {error}")
        return
    if not row.first.scores:  # Old runs have stored no matrix.
        section.panels.append(_drawn(f"Confusion matrix: {row.name_of_first}", figures.confusion, inspection))
    section.panels.append(_drawn(f"t-SNE: {row.name_of_first}", figures.embeddings, inspection))
