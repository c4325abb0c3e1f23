"""From a listing to clients: decoded domains, their splits, and which images each client holds.

May import: common, datasets.
"""
