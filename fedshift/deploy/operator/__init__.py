"""What the operator does: making bundles, submitting and stopping runs, and seeing their status.

May import: common, datasets, strategies, deploy.server, deploy.site, launch.
"""
