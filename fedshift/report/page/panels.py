"""The panels of one model. All come from what was stored when it was scored, so they agree with each other."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.evaluation.counts import Counts
from fedshift.common.evaluation.metrics import AnyCounts
from fedshift.common.evaluation.positive_class import positive_class
from fedshift.common.results.comparison import Gaps
from fedshift.common.results.scores import Scores
from fedshift.common.scenarios.base import apart
from fedshift.report.comparison import gap_as_text
from fedshift.report.figures import scores as draw
from fedshift.report.groups import OVERALL, Record
from fedshift.report.page.parts import Matrix, Panel, Picture
from fedshift.report.site_tables import DIGITS, NAMES

_MOST_CLASSES = 12  # that get a curve each, and a matrix for each site
_LEAST_IN_A_BIN = 5


def gains(title: str, caption: str, by_site: Mapping[str, Gaps], figures: Sequence[str], table: bool = True) -> Panel:
    panel = Panel(title, caption)
    labels = {figure: f"Gain in {NAMES[figure]}" + ("" if figure == "auc" else " (points)") for figure in figures}
    lines = [["", *labels.values()]]
    for site, gaps in by_site.items():
        dumped = {figure: gap.model_dump() if (gap := gaps.get(figure)) else None for figure in figures}
        lines.append([site, *(gap_as_text(gap, DIGITS[figure]) for figure, gap in dumped.items())])
    if table and by_site:
        panel.tables.append(lines)
    for figure, label in labels.items():
        known = {site: gap for site, gaps in by_site.items() if (gap := gaps.get(figure))}
        if len(known) > 1 and any(gap.interval for gap in known.values()):
            panel.pictures.append(Picture.of(label, draw.gains(label, known)))
    return panel


def positive_of(record: Record) -> int | None:
    """The class that the model is there to find, if that is known."""
    calibration = getattr(record.results, "calibration", None) or {}
    if calibration.get("threshold") is not None:
        return calibration["positive"]
    settings = Settings.model_construct(positive_class=record.config.get("positive-class"))
    return positive_class(settings, record.results.classes)


def curves(record: Record, counts: Mapping[str, AnyCounts], scores: Mapping[str, Scores], whose: str = "") -> Panel:
    """A site that has `scores` gets a dot where its model operates."""
    classes = record.results.classes
    positive = positive_of(record)
    if len(classes) == 2:
        pictures = _roc_by_site(counts, classes, 1 if positive is None else positive, scores)
    elif len(classes) <= _MOST_CLASSES:
        pictures = [each for site in counts for each in _roc_by_class(site, counts[site], classes, scores.get(site))]
    else:
        pooled = {site: draw.roc_points(each.ranks.sum(0)) for site, each in counts.items()}
        pictures = [Picture.of("ROC curves", draw.roc("ROC, all classes pooled", pooled, {}))] if pooled else []
    caption = f"{whose} A ROC curve shows what each threshold would find of a class, against its false alarms."
    if scores and len(classes) <= _MOST_CLASSES:
        caption += " A dot marks the model's own labels."
    if not all(isinstance(each, Counts) for each in counts.values()):
        caption += " Real sites send only coarse counts, so these curves are rough, and there is none of reliability."
    if reliable := _reliability(counts):
        caption += " Probabilities can be taken at their word where the reliability curve follows the diagonal."
        caption += f" It leaves out bins of fewer than {_LEAST_IN_A_BIN} images."
    title = "ROC and reliability curves" if reliable else "ROC curves"
    return Panel(title, caption, pictures=[*pictures, *reliable])


def _operating_point(scores: Scores | None, name: str) -> tuple[float, float] | None:
    if scores is None or (found := scores.sensitivity[name]) is None or (cleared := scores.specificity[name]) is None:
        return None
    return 100 - cleared, found


def _roc(title: str, lines: Mapping[str, tuple[np.ndarray, tuple[float, float] | None]]) -> list[Picture]:
    """Each line has its ranks and its operating point. It needs images on both sides."""
    drawn = {name: draw.roc_points(ranks) for name, (ranks, _) in lines.items() if ranks.sum(1).all()}
    points = {name: point for name, (_, point) in lines.items() if point}
    return [Picture.of(title, draw.roc(title, drawn, points))] if drawn else []


def _roc_by_site(
    counts: Mapping[str, AnyCounts], classes: Sequence[str], positive: int, scores: Mapping[str, Scores]
) -> list[Picture]:
    name = classes[positive]
    lines = {site: (each.ranks[positive], _operating_point(scores.get(site), name)) for site, each in counts.items()}
    return _roc(f"ROC for {name}", lines)


def _roc_by_class(site: str, counts: AnyCounts, classes: Sequence[str], scores: Scores | None) -> list[Picture]:
    lines = {name: (ranks, _operating_point(scores, name)) for name, ranks in zip(classes, counts.ranks, strict=True)}
    return _roc(f"ROC at {site}", lines)


def _reliability(counts: Mapping[str, AnyCounts]) -> list[Picture]:
    bins = {site: each.confidence for site, each in counts.items() if isinstance(each, Counts)}
    if len(bins) > 1:
        bins[apart(OVERALL, list(bins))] = reduce(add, bins.values())
    points = {site: draw.reliability_points(each, _LEAST_IN_A_BIN) for site, each in bins.items()}
    drawn = {site: curve for site, curve in points.items() if len(curve.x) > 1}
    return [Picture.of("Reliability curves", draw.reliability(drawn))] if drawn else []


def confusion(by_site: Mapping[str, Scores], whose: str = "") -> Panel:
    caption = f"{whose} A row is a true class and a column the model's label. The shade is the share of the row."
    if any(each.unplaced for each in by_site.values()):
        caption += " Real sites leave out the wrong labels that too few patients got."
    panel = Panel("Confusion matrix", caption)
    for site, scores in by_site.items():
        sizes = scores.images_by_class()
        panel.matrices.append(Matrix(site, list(sizes), scores.confusion, list(sizes.values())))
    if panel.matrices and len((last := panel.matrices[-1]).classes) > _MOST_CLASSES:
        figure = draw.shaded_confusion(np.array(last.counts), last.classes)
        return Panel(f"{panel.title}: {last.title}", caption, pictures=[Picture.of(panel.title, figure)])
    return panel
