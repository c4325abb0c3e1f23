"""What both sides need for masks and noise: the protocol, its primitives, and the rules for what is masked.

May import: common.
"""
