"""A benchmark's table of mean ± standard deviation, and its printed forms."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from itertools import starmap
from statistics import fmean, stdev

from fedshift.common.results.predictions import inert
from fedshift.common.results.scores import Interval
from fedshift.common.text import aligned
from fedshift.report.differences import Difference
from fedshift.report.groups import Benchmark, Measure, ReportRow

DESCRIBING = ("Method", "Backbone", "Preset", "Seeds", "Departures")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "–": "--", "[": "{[}", "Δ": r"$\Delta$", "−": "$-$"}
_LATEX |= {char: f"\\{char}" for char in "&%$#_{}"}


_SHRINK_TO_FIT = (
    r"\providecommand{\resizebox}[3]{#3}",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
)


@dataclass
class Table:
    title: str
    caption: str
    figures: list[str]  # the names of the columns of figures
    rows: list[tuple[list[str], list[list[float]]]]  # the describing cells, and each figure's value by seed

    _: KW_ONLY
    describing: tuple[str, ...] = DESCRIBING  # the names of the describing cells
    digits: int = 2
    digits_of: dict[str, int] = field(default_factory=dict)  # for the figures that have others
    intervals: list[list[Interval | None]] = field(default_factory=list)  # by row and figure, if there are any
    differences: list[list[Difference | None]] = field(
        default_factory=list
    )  # by row and figure, if there is a baseline

    @property
    def numeric(self) -> range:
        """The places of the figures in a line of `cells`."""
        first = len(self.describing) - 1
        return range(first, first + len(self._headings()))

    def cells(self) -> list[list[str]]:
        """The header and the rows as text, with the long last describing column at the end, if it is used."""
        lines = [[*self.describing[:-1], *self._headings(), self.describing[-1]]]
        for row, (described, _) in enumerate(self.rows):
            lines.append([*described[:-1], *self._numbers(row), described[-1]])
        return lines if any(line[-1] for line in lines[1:]) else [line[:-1] for line in lines]

    def _headings(self) -> list[str]:
        return [text for name in self.figures for text in ([name, "Δ"] if self.differences else [name])]

    def _numbers(self, row: int) -> list[str]:
        described, columns = self.rows[row]
        seeds = described[self.describing.index("Seeds")].count(",") + 1
        texts = []
        for column, values in enumerate(columns):
            digits = self.digits_of.get(self.figures[column], self.digits)
            text = _spread(values, digits)
            if self.intervals and (interval := self.intervals[row][column]):
                text += f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})"
            texts.append(_counted(text, len(values), seeds))
            if self.differences:
                gap = self.differences[row][column]
                texts.append(_counted(gap.as_text(self.digits), gap.pairs, seeds) if gap else "–")
        return texts


def _spread(values: list[float], digits: int) -> str:
    if not values:
        return "–"
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def _counted(text: str, count: int, seeds: int) -> str:
    return text if count in (0, seeds) else f"{text} (n={count})"


def table_of(benchmark: Benchmark, measure: Measure | None = None) -> Table:
    """By default, of the scenario's own figures."""
    rule, columns = (measure or benchmark.scenario.table)([group.results for group in benchmark.groups])
    rows = [(describe(group), list(row.values())) for group, row in zip(benchmark.groups, columns, strict=True)]
    return Table(benchmark.title, caption_for(benchmark, rule), list(columns[0]), rows)


def caption_for(benchmark: Benchmark, rule: str) -> str:
    caption = f"{rule}; no checkpoint is picked. Mean ± sample standard deviation over seeds."
    if short := [g.label for g in benchmark.groups if any(map(benchmark.scenario.is_partly_scored, g.results))]:
        caption += f" Some test images could not be scored for: {'; '.join(short)}."
    if benchmark.mixes_data:
        caption += " The rows ran on different data, so those with another `data=` do not compare."
    if any(group.flaws for group in benchmark.groups):
        caption += " What was dropped, withheld or not used is that of a row's worst run."
    return caption


def describe(group: ReportRow) -> list[str]:
    settings = group.first.settings
    departures = ", ".join(filter(None, [group.differences, *group.flaws]))
    seeds = ", ".join(map(str, group.seeds))
    return [group.first.results.method, settings["backbone"], settings["preset"], seeds, departures]


def as_text(table: Table) -> str:
    """No cell is cut or wrapped, however narrow the terminal."""
    lines = [["".join(filter(str.isprintable, cell)) for cell in line] for line in table.cells()]
    return "\n".join([table.title, *aligned(lines), table.caption, ""])


def as_markdown(table: Table) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*\[\]<|&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    header, *rows = [f"| {' | '.join(map(plain, line))} |" for line in table.cells()]
    rule = "|---" * len(table.cells()[0]) + "|"
    return "\n".join([f"**{plain(table.title)}**", "", header, rule, *rows, "", plain(table.caption), ""])


def as_latex(table: Table) -> str:
    """It needs the package booktabs. With graphicx too, a table that is too wide shrinks to fit."""

    def plain(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))

    def cell(place: int, text: str) -> str:
        """The columns of differences double a table's width, so its figures then take two lines."""
        first, _, rest = text.partition(" ")
        if not (table.differences and place in table.numeric and rest):
            return plain(text)
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{plain(first)}\\ \relax {plain(rest)}\end{{tabular}}"

    header, *rows = [" & ".join(starmap(cell, enumerate(line))) + r" \\" for line in table.cells()]
    columns = "l" * table.numeric.start + "r" * len(table.numeric)
    if len(table.cells()[0]) > len(columns):
        columns += "p{4cm}"
    top = [r"\begin{table}", r"\centering", rf"\caption{{{plain(table.title)}. {plain(table.caption)}}}"]
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*top, *_SHRINK_TO_FIT, *body, r"\end{tabular}}", r"\end{table}", ""])


def as_csv(tables: list[Table]) -> str:
    """One row for each figure, so that all the tables fit one file."""
    lines = [line for table in tables for line in _csv_lines(table)]
    always = ["benchmark", *map(str.lower, DESCRIBING), "figure", "mean", "std", "n", "selection"]
    names = dict.fromkeys([*always, *(name for line in lines for name in line)])
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return buffer.getvalue()


def _csv_lines(table: Table) -> Iterator[dict[str, object]]:
    for row, (described, columns) in enumerate(table.rows):
        names = ["benchmark", *map(str.lower, table.describing)]
        words = dict(zip(names, map(inert, (table.title, *described)), strict=True))
        for column, values in enumerate(columns):
            if not values:
                continue
            line: dict[str, object] = {**words, "figure": inert(table.figures[column]), "selection": table.caption}
            line |= {"mean": f"{fmean(values):.4f}", "n": len(values)}
            if len(values) > 1:
                line["std"] = f"{stdev(values):.4f}"
            if table.intervals and (interval := table.intervals[row][column]):
                line |= {"interval_low": f"{interval[0]:.4f}", "interval_high": f"{interval[1]:.4f}"}
            if table.differences and (gap := table.differences[row][column]):
                line |= {"against": inert(gap.baseline), "pairs": gap.pairs, "difference": f"{gap.mean:.4f}"}
                if (margin := gap.margin) is not None:
                    line |= {"low": f"{gap.mean - margin:.4f}", "high": f"{gap.mean + margin:.4f}"}
            yield line
