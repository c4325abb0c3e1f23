"""Reading images that are laid out in folders, and the split lists beside them.

May import: common, datasets.reading, datasets.tables.
"""
