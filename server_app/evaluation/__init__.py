"""Asking the clients how good the model is: accuracy after a round, final scores, and evidence without labels.
An adaptation also asks for its start, and for the target's choice of a model.

May import: common, server_app.checkpoint, server_app.messaging, server_app.schedule.
"""
