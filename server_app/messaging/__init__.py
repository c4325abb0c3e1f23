"""Sending requests to clients and collecting their replies, with retries, time-outs and the steps of a masked sum.

May import: common, server_app.aggregation, server_app.checkpoint, server_app.reporting.
"""
