"""Linear heads from sums of features: the balanced one, tuning by cross-validation, and a site's own.

May import: common.protocol.records, common.training.
"""
