"""A benchmark's table of mean ± standard deviation, and its printed forms."""

import csv
import io
import re
from dataclasses import dataclass
from statistics import fmean, stdev

from fedshift.common.results.predictions import inert
from fedshift.common.text import aligned
from fedshift.report.groups import Benchmark, ReportRow

_DESCRIBING = ("Method", "Backbone", "Preset", "Seeds", "Departures")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "–": "--", "[": "{[}"} | {char: f"\\{char}" for char in "&%$#_{}"}


@dataclass
class Table:
    title: str
    caption: str
    figures: list[str]  # the names of the columns of figures
    rows: list[tuple[list[str], list[list[float]]]]  # the describing cells, and each figure's value by seed

    @property
    def numeric(self) -> range:
        """The places of the figures in a line of `cells`."""
        return range(len(_DESCRIBING) - 1, len(_DESCRIBING) - 1 + len(self.figures))

    def cells(self) -> list[list[str]]:
        """The header and the rows as text, with the long last describing column at the end, if it is used."""
        lines = [[*_DESCRIBING[:-1], *self.figures, _DESCRIBING[-1]]]
        for described, values in self.rows:
            seeds = described[3].count(",") + 1
            lines.append([*described[:-1], *(_spread(each, seeds) for each in values), described[-1]])
        return lines if any(line[-1] for line in lines[1:]) else [line[:-1] for line in lines]


def _spread(values: list[float], seeds: int) -> str:
    if not values:
        return "–"
    text = f"{fmean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")
    return text if len(values) == seeds else f"{text} (n={len(values)})"


def table_of(benchmark: Benchmark) -> Table:
    scenario = benchmark.scenario
    rows = [[record.results for record in group.records] for group in benchmark.groups]
    rule, columns = scenario.table(rows)
    figures = list(columns[0])
    values = [list(row.values()) for row in columns]
    caption = f"{rule}; no checkpoint is picked. Mean ± sample standard deviation over seeds."
    if short := [g.label for g in benchmark.groups if any(scenario.is_partly_scored(r.results) for r in g.records)]:
        caption += f" Some test images could not be scored for: {'; '.join(short)}."
    if benchmark.mixes_data:
        caption += " The rows ran on different data, so those with another `data=` do not compare."
    if any(group.flaws for group in benchmark.groups):
        caption += " What was dropped, withheld or not used is that of a row's worst run."
    return Table(benchmark.title, caption, figures, list(zip(map(_describe, benchmark.groups), values, strict=True)))


def _describe(group: ReportRow) -> list[str]:
    settings = group.first.settings
    seeds = ", ".join(map(str, sorted({record.seed for record in group.records})))
    departures = ", ".join(filter(None, [group.differences, *group.flaws]))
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
    """It needs the package booktabs."""

    def plain(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))

    header, *rows = [" & ".join(map(plain, line)) + r" \\" for line in table.cells()]
    columns = "llll" + "r" * len(table.figures)
    if len(table.cells()[0]) > len(columns):
        columns += "p{4cm}"
    top = [r"\begin{table}", r"\centering", rf"\caption{{{plain(table.title)}. {plain(table.caption)}}}"]
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*top, *body, r"\end{tabular}", r"\end{table}", ""])


def as_csv(tables: list[Table]) -> str:
    """One row for each figure, so that all the tables fit one file."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["benchmark", *map(str.lower, _DESCRIBING), "figure", "mean", "std", "n", "selection"])
    for table in tables:
        for described, columns in table.rows:
            for figure, values in zip(table.figures, columns, strict=True):
                if values:
                    numbers = f"{fmean(values):.4f}", f"{stdev(values):.4f}" if len(values) > 1 else "", len(values)
                    writer.writerow([*map(inert, (table.title, *described, figure)), *numbers, table.caption])
    return buffer.getvalue()
