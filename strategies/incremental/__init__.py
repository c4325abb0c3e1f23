"""RefFiL and its baselines: domains arrive in turn.

May import: common.method.
"""
