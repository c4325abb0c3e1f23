"""Files: the run folder, tensor files, the cache, and every stored format with its migrations.

May import: common.
"""
