"""Many runs as one: sweeps, and the comparison of a study.

May import: common, datasets, strategies, launch, report.
"""
