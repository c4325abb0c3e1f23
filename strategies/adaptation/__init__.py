"""FDAC and its baselines: labelled sources help an unlabelled target.

May import: common.method.
"""
