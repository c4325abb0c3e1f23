"""Finding whose image each one is, keeping a patient's images together, and keeping names from leaving a site.

May import: common, datasets.
"""
