"""The ServerApp. run.py takes a run from start to end, and rounds.py plays one round. It gets no image.

May import: common, strategies, datasets.partition.tiny_images.
"""
