"""What a run's images show: how many there are, which classes are confused, and how their features lie."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedshift.common.storage.run_folder import RunFolder
from fedshift.datasets.reading.listing import StoredListing
from fedshift.report.figures.drawing import add_legend, colour_of, draw_grid, new_figure, shortened
from fedshift.report.groups import Benchmark

if TYPE_CHECKING:
    from fedshift.report.inspection import Embedding, Inspection

_MARKERS = "os^DvPX*"
_MOST_NAMED = 70  # classes whose names still fit under their bars


def class_counts(benchmark: Benchmark) -> Figure | None:
    """The labelled images of each class and domain that the first run read, for training and scoring together."""
    record = benchmark.groups[0].first
    if record.config.get("epsilon") or record.results.privacy.get("secure_aggregation"):
        return None
    listing = StoredListing.read(RunFolder(record.run.folder).listing)
    counts = Counter((row.domain, row.label) for row in (listing.rows if listing else ()) if row.pixels and row.label)
    if not counts:
        return None
    classes = sorted({str(label) for _, label in counts})
    figure, (axes,) = new_figure(1, (min(11.2, 5 + 0.15 * len(classes)), 3.6))
    below = np.zeros(len(classes))
    for number, domain in enumerate(benchmark.domains):
        heights = [counts[domain, name] for name in classes]
        axes.bar(range(len(classes)), heights, bottom=below, color=colour_of(number))
        below += heights
    if len(classes) <= _MOST_NAMED:
        axes.set_xticks(range(len(classes)), classes, rotation=60, ha="right", rotation_mode="anchor")
    axes.set(xlabel="class", ylabel="images", xlim=(-1, len(classes)))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, benchmark.domains)
    return figure


def confusion(inspection: "Inspection") -> Figure:
    """The final model's counts; the shade is the share of the true class."""
    counts = inspection.confusion
    side = 1.8 + 0.36 * min(len(inspection.classes), 20)
    figure, (axes,) = new_figure(1, (side, side))
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    draw_grid(axes, shares, inspection.classes, inspection.classes, np.where(counts > 0, counts.astype(str), ""))
    axes.set(xlabel="predicted", ylabel="true")
    return figure


def embeddings(inspection: "Inspection") -> Figure | None:
    """t-SNE of the features of up to 600 scored images. Colour is the class, and shape the domain."""
    return embedding_grid({"": inspection.embeddings})


def embedding_grid(rows: dict[str, list["Embedding"]]) -> Figure | None:
    """A line of panels for each named row. Rows of one panel stand side by side."""
    drawn = [embedding for row in rows.values() for embedding in row]
    if not drawn:
        return None
    across = max(map(len, rows.values()))
    figure, panels = new_figure(len(rows) * across, (2.5, 2.5), across if across > 1 else 4)
    domains = dict.fromkeys(name for embedding in drawn for name in sorted(set(embedding.domains)))
    is_mixed = any(len(set(embedding.domains)) > 1 for embedding in drawn)
    markers = {name: _MARKERS[number % len(_MARKERS) if is_mixed else 0] for number, name in enumerate(domains)}
    labels = sorted({str(label) for embedding in drawn for label in embedding.labels})
    for axes in panels:
        axes.set_axis_off()
    for line, (name, row) in enumerate(rows.items()):
        for axes, embedding in zip(panels[line * across :], row, strict=False):
            _scatter(axes, embedding, markers, labels)
        panels[line * across].set_ylabel(shortened(name, 32, 3))
    keys = [(colour_of(number), "o", label) for number, label in enumerate(labels)]
    keys += [("black", marker, name) for name, marker in markers.items() if is_mixed]
    figure.set_size_inches(max(figure.get_figwidth(), 5), figure.get_figheight() + 0.6)
    handles = [Line2D([], [], color=colour, marker=marker, ls="", label=name) for colour, marker, name in keys]
    figure.legend(handles=handles, loc="outside lower center", ncols=round(figure.get_figwidth() / 1.5))
    return figure


def _scatter(axes: Any, embedding: "Embedding", markers: dict[str, str], labels: list[str]) -> None:
    for name, marker in markers.items():
        here = embedding.domains == name
        colours = [colour_of(labels.index(label)) for label in embedding.labels[here]]
        axes.scatter(*embedding.points[here].T, c=colours or None, marker=marker, s=10, linewidths=0)
    axes.set_axis_on()
    axes.set(title=embedding.title, xticks=[], yticks=[])
