"""The server's dealings with real sites: their reports, the agreed roster, and their progress.

May import: common, server_app.messaging, server_app.reporting, server_app.scenarios.
"""
