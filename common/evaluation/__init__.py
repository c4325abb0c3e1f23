"""From a model's outputs to counts, and from counts to figures, intervals and calibration. A new metric goes in
metrics.py.

May import: common.
"""
