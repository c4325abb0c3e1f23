"""From rows of a corpus to batches on the device.

May import: common, datasets, client_app.privacy.patients.
"""
