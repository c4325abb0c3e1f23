"""The classifiers that methods put on a backbone, and the axes along which their weights grow.

May import: common.
"""
