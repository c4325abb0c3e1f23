"""All use of Flower's and Ray's internals. tests/test_architecture.py lists their private names.

May import: common.errors, common.protocol.
"""
