"""Looking for what would spoil a study: `data check`, near-duplicates, masks and a contact sheet.

May import: common, datasets.
"""
