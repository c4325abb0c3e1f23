"""The backbones, and the small networks that methods put on top of them.

May import: common.
"""
