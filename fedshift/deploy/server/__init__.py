"""The server's service: the SuperLink, the status server, the registry of sites and the gateway.

May import: common, deploy.environment, deploy.operator.
"""
