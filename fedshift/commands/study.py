"""`fedshift compare`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedshift.commands import options
from fedshift.commands.options import text
from fedshift.common.text import shown_lines
from fedshift.launch.exits import interrupt_on_signals, reports_errors

if TYPE_CHECKING:
    from fedshift.common.config.request import Request

Folds = Annotated[int, typer.Option(metavar="K", min=2, help="Each site's images are dealt into K folds, by group.")]
StopAfter = Annotated[int | None, typer.Option(metavar="N", min=1, help="Run only the first N folds.")]
ComparisonFolder = Annotated[Path, text("DIR", "The folder for the runs and comparison.json.")]


@reports_errors
def compare(
    data: Annotated[str, text("PATH", "The images; each domain is a site.")],
    out: ComparisonFolder,
    method: options.Method = None,
    folds: Folds = 5,
    stop_after: StopAfter = None,
    domains: options.Domains = None,
    assignments: options.Assignments = None,
) -> int:
    """For each site: alone, federated, with its own head, pooled, and unseen. Run it again to resume."""
    from fedshift.launch.environment import PRIVACY_SWITCHES

    os.environ.update(PRIVACY_SWITCHES)
    from fedshift.experiments.compare import simulating

    given = options.request_of(None, assignments, None, False, data=data, method=method, domains=domains).layers[-1]
    with simulating(given) as (settings, carry_out):
        return show_comparison(settings, out, folds, stop_after, carry_out)


def show_comparison(
    settings: dict[str, Any], out: Path, folds: int, stop_after: int | None, carry_out: Callable[["Request"], object]
) -> int:
    from fedshift.experiments.compare import COMPARISON_FILE, Comparison
    from fedshift.report.comparison import CAPTION, FIGURES, comparison_table, findings
    from fedshift.terminal import plain_console, print_table

    console = plain_console()

    def say(line: str) -> None:
        console.print(shown_lines(line), soft_wrap=True)

    interrupt_on_signals()
    try:
        found = Comparison(settings, out.expanduser().absolute(), folds, carry_out, say).run(stop_after)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on.", file=sys.stderr)
        return 130
    say(f"\n{found['method']}, on the test images of {found['folds_done']} of {folds} folds:")
    for figure in FIGURES:
        print_table(console, comparison_table(found, figure))
        say("")
    for line in (CAPTION, *findings(found), f"All figures are in {out / COMPARISON_FILE}"):
        say(line)
    return 0
