"""The ServerApp. run.py takes a run from start to end, and rounds.py plays one round. It never opens an image.

May import: common, strategies.
"""
