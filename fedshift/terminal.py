"""Printing to a terminal. Nothing here imports torch."""

from typing import TextIO

from rich.cells import cell_len
from rich.console import Console

from fedshift.common.evaluation.verdict import CAPTION, operating_table, scores_table, warnings_about
from fedshift.common.results.scores import Evaluation
from fedshift.common.text import aligned, escape_what_cannot_be_shown, shown

_GAP = 2


def plain_console(stderr: bool = False, output: TextIO | None = None) -> Console:
    """Names of domains and folders are the user's text, so nothing is read as markup."""
    escape_what_cannot_be_shown()
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr, file=output)


def print_table(console: Console, lines: list[list[str]]) -> None:
    """The first line is the header. No cell is cut: columns that do not fit go into further blocks, below."""
    columns = [[shown(cell) for cell in column] for column in zip(*lines, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    blocks: list[list[int]] = []
    for place in range(1, len(columns)):
        if not blocks or sum(widths[each] + _GAP for each in (*blocks[-1], place)) + widths[0] > console.width:
            blocks.append([])
        blocks[-1].append(place)
    for block in blocks:
        rows = list(zip(*(columns[place] for place in (0, *block)), strict=True))
        for number, line in enumerate(aligned(rows, figures_right=True)):
            console.print(line, style="" if number else "bold", soft_wrap=True)
        if block is not blocks[-1]:
            console.print()


def print_operating_point(console: Console, evaluation: Evaluation, name: str, prevalence: float | None) -> None:
    for cases, each in {"images": evaluation, "groups": evaluation.by_group}.items():
        if each:
            console.print()
            print_table(console, operating_table(each, name, prevalence, cases))
    if prevalence:
        meaning = f"how often the label {name}, and how often another label, is right"
        console.print(
            shown(f"PPV and NPV say {meaning} where {100 * prevalence:g}% of the cases are {name}."), soft_wrap=True
        )


def print_scores(console: Console, evaluation: Evaluation) -> None:
    print_table(console, scores_table(evaluation))
    if evaluation.by_group:
        console.print()
        print_table(console, scores_table(evaluation.by_group, "groups"))
    for line in (CAPTION, *(f"Warning: {warning}" for warning in warnings_about(evaluation))):
        console.print(shown(line), soft_wrap=True)
