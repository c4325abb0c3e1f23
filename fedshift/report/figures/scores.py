"""ROC curves, reliability curves and gains, from what a run has stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fedshift.common.evaluation.counts import UNIT
from fedshift.common.results.comparison import Gap
from fedshift.report.figures.drawing import colour_of, draw_grid, new_figure, shortened

_WIDTH = 3.7  # inches, which a phone still shows whole
_BETTER = "#0b6e4f"
_WORSE = "#b3261e"
_UNCLEAR = "#44506a"


class Curve(NamedTuple):
    """In percent."""

    x: np.ndarray
    y: np.ndarray


def roc_points(ranks: np.ndarray) -> Curve:
    """The false and true positive rates from each bin up. `ranks` has the other images, and then a class's own."""
    from_the_top = ranks[:, ranks.any(0)][:, ::-1]
    above = np.pad(from_the_top.cumsum(1), ((0, 0), (1, 0)))
    return Curve(*(100 * above / above[:, -1:]))


def reliability_points(confidence: np.ndarray, least_images: int = 1) -> Curve:
    """Each bin's mean top probability, and how often the most probable class is right there."""
    images, right, summed = confidence[:, confidence[0] >= least_images]
    return Curve(100 * summed / UNIT / images, 100 * right / images)


def roc(title: str, curves: Mapping[str, Curve], points: Mapping[str, tuple[float, float]]) -> Figure:
    figure, axes = _square(title, curves, "")
    for number, name in enumerate(curves):
        if name in points:
            axes.plot(*points[name], "o", color=colour_of(number), markeredgecolor="white", markersize=7)
    axes.set(xlabel="100 − specificity (%)", ylabel="Sensitivity (%)")
    return figure


def reliability(curves: Mapping[str, Curve]) -> Figure:
    figure, axes = _square("Reliability", curves, "o")
    axes.set(xlabel="Probability of the most probable class (%)", ylabel="That class is right (%)")
    axes.set_xlim(left=min(curve.x.min() for curve in curves.values()) - 5)
    return figure


def _square(title: str, curves: Mapping[str, Curve], marker: str) -> tuple[Figure, Any]:
    figure, (axes,) = new_figure(1, (_WIDTH, 3.5 + 0.1 * len(curves)))
    axes.plot([0, 100], [0, 100], color="#aab", linestyle=":")
    lines = [axes.plot(*curve, marker=marker, ms=3, color=colour_of(n))[0] for n, curve in enumerate(curves.values())]
    axes.set(title=shortened(title), xlim=(-2, 102), ylim=(-2, 102))
    figure.legend(lines, [shortened(name, 22) for name in curves], loc="outside lower center", ncols=2)
    return figure, axes


def gains(label: str, by_site: Mapping[str, Gap]) -> Figure:
    """Only an interval that leaves out zero gets a colour."""
    figure, (axes,) = new_figure(1, (_WIDTH, 0.9 + 0.36 * len(by_site)))
    axes.axvline(0, color="#aab")
    for place, gap in enumerate(by_site.values()):
        low, high = gap.interval or (np.nan, np.nan)
        colour = _BETTER if low > 0 else _WORSE if high < 0 else _UNCLEAR
        axes.plot([low, high], [place, place], color=colour, linewidth=2)
        axes.plot(gap.difference, place, "o", color=colour)
    axes.set_yticks(range(len(by_site)), [shortened(site, 18) for site in by_site])
    axes.set(xlabel=label, ylim=(len(by_site) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)
    return figure


def shaded_confusion(counts: np.ndarray, classes: list[str]) -> Figure:
    """For more classes than a table can hold."""
    figure, (axes,) = new_figure(1, (7, 7))
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    draw_grid(axes, shares, classes, classes, np.where(counts > 0, counts.astype(str), ""))
    axes.set(xlabel="predicted", ylabel="true")
    return figure
