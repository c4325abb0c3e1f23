"""Telling the user what a run is doing.

May import: common.
"""
