"""A report's pictures. Each function returns a Matplotlib figure, or None if the runs hold nothing for it.

May import: common, datasets, report.
"""

from fedshift.report.figures.drawing import STYLE
from fedshift.report.figures.images import class_counts, confusion, embeddings
from fedshift.report.figures.training import box_plots, heat_maps, learning_curves, traffic

__all__ = ["STYLE", "box_plots", "class_counts", "confusion", "embeddings", "heat_maps", "learning_curves", "traffic"]
