"""Tables of balanced accuracy, AUC and accuracy by site, with their intervals."""

from statistics import fmean

from fedshift.common.results.comparison import ARMS, Gap
from fedshift.common.results.scores import Interval, Scores
from fedshift.report.comparison import CAPTION, GAIN
from fedshift.report.groups import Benchmark, Record, ReportRow
from fedshift.report.subjects import StoredComparison
from fedshift.report.tables import DESCRIBING, Table, describe

NAMES = {"balanced_accuracy": "balanced accuracy", "auc": "AUC", "accuracy": "accuracy"}
DIGITS = {"balanced_accuracy": 1, "auc": 3, "accuracy": 1}
HEADINGS = {"balanced_accuracy": "Balanced accuracy (%)", "auc": "AUC", "accuracy": "Accuracy (%)"}


def _empty(title: str, caption: str, *more: str) -> Table:
    describing = (*DESCRIBING[:-1], *more, DESCRIBING[-1])
    digits = {HEADINGS[figure]: each for figure, each in DIGITS.items()}
    return Table(f"{title}, by site", caption, list(HEADINGS.values()), [], describing=describing, digits_of=digits)


def _add(table: Table, described: list[str], by_seed: list[Scores]) -> None:
    values = [[value for each in by_seed if (value := getattr(each, figure)) is not None] for figure in HEADINGS]
    table.rows.append((described, values))
    table.intervals.append([_mean_interval(by_seed, figure) for figure in HEADINGS])


def _mean_interval(by_seed: list[Scores], figure: str) -> Interval | None:
    known = [interval for each in by_seed if (interval := each.interval(figure))]
    return (fmean(low for low, _ in known), fmean(high for _, high in known)) if known else None


def _add_row(table: Table, row: ReportRow) -> None:
    *described, departures = describe(row)
    for site in dict.fromkeys(site for record in row.records for site in record.scores):
        by_seed = [record.scores[site] for record in row.records if site in record.scores]
        _add(table, [*described, site, departures], by_seed)


def of_benchmark(benchmark: Benchmark) -> Table:
    """It has no rows if the runs are too old to have these figures."""
    caption = "The final model's scores. Brackets hold 95% intervals for the luck of the scored images."
    if any(len(row.seeds) > 1 for row in benchmark.groups):
        caption += " Figures and the ends of their intervals are means over seeds; ± is the standard deviation."
    if len(benchmark.groups) > 1:
        caption += f" Ranked by {NAMES[benchmark.ranked_by]}."
    table = _empty(benchmark.title, caption, "Site")
    for row in benchmark.best(len(benchmark.groups)):
        _add_row(table, row)
    return table


def of_model(record: Record) -> Table:
    table = _empty(record.run.folder.name, "Brackets hold 95% intervals.", "Site")
    _add_row(table, ReportRow([record]))
    return table


def of_comparison(comparison: StoredComparison) -> Table:
    """At each site, the models by their balanced accuracy, and then the gain."""
    table = _empty(comparison.title, f"{CAPTION} Ranked by balanced accuracy.", "Site", "Model")
    *described, _ = describe(ReportRow([comparison.first]))
    flaws = ", ".join(comparison.found["flaws"])
    arms = {arm: scores for arm in ARMS if (scores := comparison.scores(arm))}
    for site, gaps in comparison.found["differences"][GAIN].items():
        for arm in sorted(arms, key=lambda arm: -arms[arm][site].balanced_accuracy):
            _add(table, [*described, site, arm, flaws], [arms[arm][site]])
        gains = [Gap(**gaps[figure]) if gaps[figure] else None for figure in HEADINGS]
        table.rows.append(([*described, site, GAIN, flaws], [[gap.difference] if gap else [] for gap in gains]))
        table.intervals.append([gap.interval if gap else None for gap in gains])
    return table
