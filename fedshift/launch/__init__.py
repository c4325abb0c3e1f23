"""Starting a simulation, showing its progress, and ending all its processes.

May import: common, datasets, strategies, server_app, client_app, terminal.
"""
