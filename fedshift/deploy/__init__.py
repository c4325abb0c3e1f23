"""Real sites on separate machines, and what their services share.

May import: common, launch.
"""
