"""What the figures share: their style, colours, panels and legends."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names are the user's text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "fedshift",  # The same runs give the same file.
}
_MOST_NAMED = 30  # classes whose names still fit on an axis


def colour_of(number: int) -> Any:
    return colormaps["tab20"]((2 * number + number // 10) % 20)


def shortened(text: str, width: int = 34, lines: int = 2) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder=" …")


def new_figure(count: int, size: tuple[float, float], across: int = 4) -> tuple[Figure, list[Any]]:
    columns = min(count, across)
    rows = math.ceil(count / across)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def add_legend(figure: Figure, labels: Sequence[str]) -> None:
    """The labels get the colours in turn."""
    handles = [
        Line2D([], [], color=colour_of(n), marker="o", label=shortened(text, 52, 3)) for n, text in enumerate(labels)
    ]
    columns = max(1, int(figure.get_figwidth() / (0.6 + 0.07 * min(52, max(map(len, labels))))))
    figure.set_figheight(figure.get_figheight() + 0.3 * math.ceil(len(handles) / columns))
    figure.legend(handles=handles, loc="outside lower center", ncols=columns)


def draw_grid(axes: Any, values: np.ndarray, rows: Sequence[str], names: Sequence[str], texts: np.ndarray) -> None:
    """Of more cells than have names, vectors would make a huge file."""
    edges = np.arange(len(names) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5
    is_named = len(names) <= _MOST_NAMED
    axes.pcolormesh(*edges, values, cmap="Blues", vmin=0, vmax=100, rasterized=not is_named)
    axes.set_aspect("equal")
    axes.invert_yaxis()
    if is_named:
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(rows)), rows)
        for (row, column), text in np.ndenumerate(texts):
            axes.text(
                column, row, text, ha="center", va="center", color="white" if values[row, column] > 60 else "black"
            )
