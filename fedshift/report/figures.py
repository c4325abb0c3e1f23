"""The report's pictures. Each function returns a Matplotlib figure, or None if the runs hold nothing for it."""

import math
import textwrap
from collections import defaultdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedshift.report.groups import Benchmark

if TYPE_CHECKING:
    from fedshift.report.inspection import Inspection

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names are the user's text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MARKERS = "os^DvPX*"
_MOST_NAMED = 30  # classes whose names still fit on an axis or in a legend


def _colour(number: int) -> Any:
    return colormaps["tab20"]((2 * number + number // 10) % 20)


def _short(text: str, width: int = 34, lines: int = 2) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder=" …")


def _panels(count: int, size: tuple[float, float], across: int = 4) -> tuple[Figure, list[Any]]:
    columns = min(count, across)
    rows = math.ceil(count / across)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def _legend(figure: Figure, benchmark: Benchmark) -> None:
    handles = [
        Line2D([], [], color=_colour(n), marker="o", label=_short(g.label, 52, 3))
        for n, g in enumerate(benchmark.groups)
    ]
    figure.set_figheight(figure.get_figheight() + 0.3 * math.ceil(len(handles) / 3))
    figure.legend(handles=handles, loc="outside lower center", ncols=3)


def learning_curves(benchmark: Benchmark) -> Figure | None:
    """Means over seeds and targets. Accuracy is known after each task, and wherever eval-every asked for it."""
    tasks = benchmark.scenario.task_names(benchmark.domains)
    figure, (losses, accuracies) = _panels(2, (5.6, 3.4))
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
        for axes, curve, marker in ((losses, loss_at, "."), (accuracies, accuracy_at, "o")):
            if places := sorted(curve):
                axes.plot(places, [fmean(curve[x]) for x in places], marker=marker, ms=4, color=_colour(number))
    for axes, label in ((losses, "Loss of the round's last stage (each method's own)"), (accuracies, "Accuracy (%)")):
        axes.set(title=label, xlabel="end of task" if tasks else "round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if tasks:
            axes.set_xticks(range(1, len(tasks) + 1), tasks)
    if not (losses.lines or accuracies.lines):
        return None
    if not losses.lines:
        losses.text(0.5, 0.5, "No losses are on record.", ha="center", transform=losses.transAxes)
        losses.set_axis_off()
    _legend(figure, benchmark)
    return figure


def _grid(axes: Any, values: np.ndarray, names: Any, texts: np.ndarray) -> None:
    axes.imshow(values, cmap="Blues", vmin=0, vmax=100)
    if len(names) <= _MOST_NAMED:
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for (row, column), text in np.ndenumerate(texts):
            axes.text(
                column, row, text, ha="center", va="center", color="white" if values[row, column] > 60 else "black"
            )


def heat_maps(benchmark: Benchmark) -> Figure | None:
    """Accuracy (%) on each domain after each task, as a mean over seeds."""
    records = [record for group in benchmark.groups for record in group.records]
    tasks = benchmark.scenario.task_names(benchmark.domains)
    if not tasks or any(len(r.results.steps) < len(tasks) for r in records):
        return None
    figure, panels = _panels(len(benchmark.groups), (max(2.9, 0.55 * len(benchmark.domains)),) * 2)
    for axes, group in zip(panels, benchmark.groups, strict=True):
        runs = [[step.per_domain for step in record.results.steps] for record in group.records]
        values = np.mean([[[step.get(name, np.nan) for name in benchmark.domains] for step in run] for run in runs], 0)
        _grid(axes, values, benchmark.domains, np.where(np.isnan(values), "", np.char.mod("%.0f", values)))
        axes.set(title=_short(group.label, 28), xlabel="scored on", ylabel="after")
        axes.title.set_fontsize(9)
    return figure


def box_plots(benchmark: Benchmark) -> Figure | None:
    """A domain's accuracies (%) over all tasks and seeds; in adaptation, a target's over seeds."""
    figure, (axes,) = _panels(1, (11.2, 3.4))
    width = 0.8 / len(benchmark.groups)
    for number, group in enumerate(benchmark.groups):
        for place, domain in enumerate(benchmark.domains):
            if values := [x for record in group.records for x in record.scenario.accuracies(record.results, domain)]:
                x = place - 0.4 + (number + 0.5) * width
                pen = {"color": _colour(number)}
                pens = dict.fromkeys(("boxprops", "whiskerprops", "capprops", "medianprops"), pen)
                axes.boxplot(values, positions=[x], widths=0.8 * width, showfliers=False, manage_ticks=False, **pens)
                axes.plot([x] * len(values), values, ".", **pen)
    if not axes.lines:
        return None
    axes.set_xticks(range(len(benchmark.domains)), benchmark.domains)
    axes.set_ylabel("Accuracy (%)")
    _legend(figure, benchmark)
    return figure


def traffic(benchmark: Benchmark) -> Figure | None:
    """Each run's final accuracy against all the bytes that went up and down."""
    figure, (axes,) = _panels(1, (11.2, 3.2))
    for number, group in enumerate(benchmark.groups):
        for results in (record.results for record in group.records):
            if (final := benchmark.scenario.final_accuracy(results)) is not None:
                axes.plot((results.bytes_up + results.bytes_down) / 1e6, final, "o", color=_colour(number))
    if not axes.lines:
        return None
    axes.set(xlabel="MB sent, both ways", ylabel="Final accuracy (%)")
    if axes.dataLim.x1 > 30 * axes.dataLim.x0:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.05 * axes.dataLim.x1)
    axes.xaxis.set_major_formatter("{x:,g}")
    _legend(figure, benchmark)
    return figure


def confusion(inspection: "Inspection") -> Figure:
    """The final model's counts; the shade is the share of the true class."""
    counts = inspection.confusion
    side = 1.8 + 0.36 * min(len(inspection.classes), 20)
    figure, (axes,) = _panels(1, (side, side))
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    _grid(axes, shares, inspection.classes, np.where(counts > 0, counts.astype(str), ""))
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def embeddings(inspection: "Inspection") -> Figure | None:
    """t-SNE of the features of up to 600 scored images. Colour is the class, and shape the domain."""
    if not inspection.embeddings:
        return None
    figure, panels = _panels(len(inspection.embeddings), (2.9, 2.9))
    domains = list(
        dict.fromkeys(name for embedding in inspection.embeddings for name in sorted(set(embedding.domains)))
    )
    markers = {name: _MARKERS[number % len(_MARKERS)] for number, name in enumerate(domains)}
    for axes, embedding in zip(panels, inspection.embeddings, strict=True):
        for name, marker in markers.items():
            here = embedding.domains == name
            colours = [_colour(int(label)) for label in embedding.labels[here]]
            axes.scatter(*embedding.points[here].T, c=colours or None, marker=marker, s=10, linewidths=0)
        axes.set(title=f"after {embedding.after}", xticks=[], yticks=[])
    keys = [(_colour(n), "o", name) for n, name in enumerate(inspection.classes) if len(inspection.classes) <= 20]
    keys += [("black", marker, name) for name, marker in markers.items() if len(markers) > 1]
    figure.set_size_inches(max(figure.get_figwidth(), 5), figure.get_figheight() + 0.6)
    handles = [Line2D([], [], color=colour, marker=marker, ls="", label=name) for colour, marker, name in keys]
    figure.legend(handles=handles, loc="outside lower center", ncols=round(figure.get_figwidth() / 1.5))
    return figure
