"""How accuracy depends on a setting that a sweep has varied."""

import json
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedshift.report.figures.drawing import add_legend, colour_of, new_figure, shortened
from fedshift.report.figures.training import scored_rounds
from fedshift.report.groups import Benchmark, ReportRow

Series = dict[str, ReportRow]  # rows that differ only in one setting, by its value


def varied_settings(benchmark: Benchmark) -> list[str]:
    """Those with several values in one method's rows. A switch has no figure, as its two rows say it all."""
    keys = {key for row in benchmark.groups for key, value in row.first.choices.items() if not isinstance(value, bool)}
    return [key for key in sorted(keys) if series_of(benchmark, key)]


def series_of(benchmark: Benchmark, key: str) -> dict[str, Series]:
    """By their labels. A setting that changes in step with `key`, as rounds do with epochs, sets no rows apart."""
    found: dict[str, Series] = {}
    for row in [] if benchmark.mixes_data else benchmark.groups:
        method = row.first.results.method
        kin = [other for other in benchmark.groups if other.first.results.method == method]
        others = [f"{name}={_value(row, name)}" for name in row.first.choices if _is_independent(name, key, kin)]
        label = f"{method} ({', '.join(others)})" if others else method
        found.setdefault(label, {})[_value(row, key)] = row
    return {label: series for label, series in found.items() if len(series) > 1}


def _value(row: ReportRow, key: str) -> str:
    value = row.first.choices.get(key)
    return value if isinstance(value, str) else json.dumps(value)


def _is_independent(name: str, key: str, rows: list[ReportRow]) -> bool:
    pairs = {(_value(row, key), _value(row, name)) for row in rows}
    values = {value for _, value in pairs}
    in_step = len(pairs) == len(values) == len({value for value, _ in pairs})
    return len(values) > 1 and not in_step


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _in_order(found: dict[str, Series]) -> list[str]:
    """Numbers by size, and then words."""
    values = {value for series in found.values() for value in series}
    return sorted(values, key=lambda text: (_number(text) is None, _number(text) or 0, text))


def by_setting(benchmark: Benchmark, key: str) -> Figure:
    """Each figure of the table against the setting: the mean over seeds, and a bar of one standard deviation."""
    found = series_of(benchmark, key)
    values = _in_order(found)
    _, table = benchmark.scenario.table([row.results for row in benchmark.groups])
    width = max(3.4, 0.3 * len(values))
    figure, panels = new_figure(len(table[0]), (width, 2.8), across=3)
    for axes, column in zip(panels, table[0], strict=True):
        for number, series in enumerate(found.values()):
            scores = {value: table[benchmark.groups.index(row)][column] for value, row in series.items()}
            _draw_series(axes, values, scores, number)
        axes.set(title=column, xlabel=key, ylabel="%", xlim=(-0.5, len(values) - 0.5))
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if max(map(len, values)) > 4 else {}
        axes.set_xticks(range(len(values)), [shortened(value, 20, 1) for value in values], **slant)
    add_legend(figure, list(found))
    return figure


def _draw_series(axes: Any, values: list[str], scores: dict[str, list[float]], number: int) -> None:
    """A line joins the numbers. Words have no order, so they stand alone."""
    known = [value for value in values if scores.get(value)]
    numbers = [value for value in known if _number(value) is not None]
    words = [value for value in known if value not in numbers]
    for chosen, form in ((numbers, "o-"), (words, "o")):
        means = [fmean(scores[value]) for value in chosen]
        spreads = [stdev(scores[value]) if len(scores[value]) > 1 else 0 for value in chosen]
        axes.errorbar(list(map(values.index, chosen)), means, spreads, fmt=form, ms=4, color=colour_of(number))


def curves_by_setting(benchmark: Benchmark, key: str) -> Figure | None:
    """Accuracy in each scored round, as a mean over the runs, with a panel for each value of the setting."""
    found = series_of(benchmark, key)
    values = _in_order(found)
    curves = [{value: scored_rounds(row) for value, row in series.items()} for series in found.values()]
    if all(len(points) < 2 for series in curves for points in series.values()):
        return None
    figure, panels = new_figure(len(values), (3.4, 2.8), across=3)
    for axes, value in zip(panels, values, strict=True):
        for number, series in enumerate(curves):
            if series.get(value):
                rounds, _, accuracies = zip(*series[value], strict=True)
                axes.plot(rounds, accuracies, marker=".", color=colour_of(number))
        axes.sharey(panels[0])
        axes.set(title=shortened(f"{key}={value}"), xlabel="round", ylabel="Accuracy (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(figure, list(found))
    return figure
