"""A site's service: its bundle, its checks, and the worker that answers a run's messages.

May import: common, datasets, client_app, deploy.environment, deploy.operator, deploy.server.
"""
