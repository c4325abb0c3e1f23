"""What may leave a site: its policy, the outgoing filter, its part in a masked sum, its keys and its ledgers.

May import: common, datasets, client_app.message_config, client_app.runtime.
"""
