"""The datasets that are known by name: the demo, their publishers, downloads and their own file formats.

May import: common, datasets.reading.
"""
