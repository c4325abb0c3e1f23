"""The settings: their fields, resolving a request once, and loading what a run has stored.

May import: common.
"""
