"""How accuracy grew with the rounds, the tasks and the bytes."""

from collections import defaultdict
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedshift.report.figures.drawing import add_legend, colour_of, draw_grid, new_figure, shortened
from fedshift.report.groups import Benchmark, ReportRow

_LOSS = "Loss of the round's last stage (each method's own)"
_ACCURACY = "Accuracy (%)"


def learning_curves(benchmark: Benchmark) -> Figure | None:
    """Means over seeds and targets. Accuracy is known after each task, and wherever eval-every asked for it."""
    tasks = benchmark.tasks
    curves: dict[str, dict[int, dict[float, list[float]]]] = {_LOSS: {}, _ACCURACY: {}}
    for number, group in enumerate(benchmark.groups):
        loss_at: dict[float, list[float]] = defaultdict(list)
        accuracy_at: dict[float, list[float]] = defaultdict(list)
        for record in group.records:
            rows = record.run.metrics
            before = len(record.results.earlier_domains)
            scale = len({row["task"] for row in rows}) / len(rows) if rows and tasks else 1
            for row in rows:
                known = [stage["loss"] for stage in row["stages"] if stage["loss"] is not None]
                x = before + row["round"] * scale
                if known:
                    loss_at[x].append(known[-1])
                if row.get("pooled_accuracy") is not None:
                    accuracy_at[x].append(row["pooled_accuracy"])
            if tasks and not rows:
                for task, step in enumerate(record.results.steps, 1):
                    accuracy_at[task].append(step.pooled_accuracy)
        curves[_LOSS][number] = loss_at
        curves[_ACCURACY][number] = accuracy_at
    drawn = {label: rows for label, rows in curves.items() if any(len(curve) > 1 for curve in rows.values())}
    if not drawn:
        return None
    figure, panels = new_figure(len(drawn), (5.6, 3.4))
    for axes, (label, by_row) in zip(panels, drawn.items(), strict=True):
        for number, curve in by_row.items():
            places = sorted(curve)
            axes.plot(places, [fmean(curve[x]) for x in places], marker="o", ms=3, color=colour_of(number))
        axes.set(title=label, xlabel="end of task" if tasks else "round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if tasks:
            axes.set_xticks(range(1, len(tasks) + 1), tasks)
    add_legend(figure, [group.label for group in benchmark.groups])
    return figure


def heat_maps(benchmark: Benchmark) -> Figure | None:
    """Accuracy (%) on each domain after each task, as a mean over seeds."""
    if not (tasks := benchmark.finished_tasks) or len(benchmark.domains) < 2:
        return None
    figure, panels = new_figure(len(benchmark.groups), (max(2.9, 0.55 * len(benchmark.domains)),) * 2)
    for axes, group in zip(panels, benchmark.groups, strict=True):
        values = np.array(
            [[fmean(group.accuracies(task, name) or [np.nan]) for name in benchmark.domains] for task in tasks]
        )
        draw_grid(axes, values, tasks, benchmark.domains, np.where(np.isnan(values), "", np.char.mod("%.0f", values)))
        axes.set(title=shortened(group.label, 28), xlabel="scored on", ylabel="after")
        axes.title.set_fontsize(9)
    return figure


def box_plots(benchmark: Benchmark) -> Figure | None:
    """A domain's accuracies (%) over all tasks and seeds; in adaptation, a target's over seeds."""
    figure, (axes,) = new_figure(1, (11.2, 3.4))
    width = 0.8 / len(benchmark.groups)
    has_a_spread = False
    for number, group in enumerate(benchmark.groups):
        for place, domain in enumerate(benchmark.domains):
            if values := [x for record in group.records for x in record.scenario.accuracies(record.results, domain)]:
                has_a_spread |= len(values) > 1
                x = place - 0.4 + (number + 0.5) * width
                pen = {"color": colour_of(number)}
                pens = dict.fromkeys(("boxprops", "whiskerprops", "capprops", "medianprops"), pen)
                axes.boxplot(values, positions=[x], widths=0.8 * width, showfliers=False, manage_ticks=False, **pens)
                axes.plot([x] * len(values), values, ".", **pen)
    if not has_a_spread:
        return None
    axes.set_xticks(range(len(benchmark.domains)), benchmark.domains)
    axes.set_ylabel("Accuracy (%)")
    add_legend(figure, [group.label for group in benchmark.groups])
    return figure


def scored_rounds(row: ReportRow) -> list[tuple[int, float, float]]:
    """The round, the MB sent so far and the accuracy, as means over the runs, for each round that all have scored."""
    key = "unseen_accuracy" if row.first.scenario.scored_on(row.first.results) == "unseen" else "pooled_accuracy"
    runs = [{line["round"]: line for line in record.run.metrics if line.get(key) is not None} for record in row.records]
    points = []
    for number in sorted(set(runs[0]).intersection(*runs)):
        lines = [run[number] for run in runs]
        sent = fmean(line["bytes_up"] + line["bytes_down"] for line in lines) / 1e6
        points.append((number, sent, fmean(line[key] for line in lines)))
    return points


def traffic(benchmark: Benchmark) -> Figure | None:
    """Accuracy against the bytes sent so far. A line is a row's mean over its scored rounds, and a dot a run's end."""
    figure, (axes,) = new_figure(1, (7.5, 3.6))
    for number, group in enumerate(benchmark.groups):
        if points := scored_rounds(group):
            _, sent, accuracies = zip(*points, strict=True)
            axes.plot(sent, accuracies, marker=".", ms=4, color=colour_of(number))
        for results in group.results:
            if (final := benchmark.scenario.final_accuracy(results)) is not None:
                axes.plot((results.bytes_up + results.bytes_down) / 1e6, final, "o", alpha=0.6, color=colour_of(number))
    if len({round(sent, 2) for line in axes.lines for sent in np.ravel(line.get_xdata())}) < 2:
        return None
    axes.set(xlabel="MB sent, both ways", ylabel="Accuracy (%)")
    if axes.dataLim.x1 > 30 * axes.dataLim.x0 > 0:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.05 * axes.dataLim.x1)
    axes.xaxis.set_major_formatter("{x:,g}")
    add_legend(figure, [group.label for group in benchmark.groups])
    return figure
