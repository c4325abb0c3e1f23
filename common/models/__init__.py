"""The backbones: building them, dividing them, and reading their features.

May import: common.
"""
