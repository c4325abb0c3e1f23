"""What a run has found, as it is stored: results.json, scores, history and predictions.

May import: common.errors, common.storage, common.text.
"""
