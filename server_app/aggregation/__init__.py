"""Checking the replies to a stage and accumulating them, plain or masked.

May import: common, server_app.messaging, server_app.schedule.
"""
