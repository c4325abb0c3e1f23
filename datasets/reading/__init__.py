"""The one reading of `--data`, which begins in dataset.py: recognising its form, and listing its images. A new form of
dataset goes in discovery.py.

May import: common, datasets.
"""
