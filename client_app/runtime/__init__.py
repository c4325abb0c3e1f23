"""What a client's process keeps for a run, simulated or at a real site, and a real site's own config.

May import: common, datasets, strategies, client_app.
"""
