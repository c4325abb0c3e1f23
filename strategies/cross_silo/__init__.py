"""The methods for labelled sites that all train together.

May import: common.method.
"""
