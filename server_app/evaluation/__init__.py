"""Asking the clients how good the model is: accuracy after a round, final scores, and evidence without labels.

May import: common, server_app.checkpoint, server_app.messaging, server_app.schedule.
"""
