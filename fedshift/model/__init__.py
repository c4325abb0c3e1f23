"""Using a finished model: predict, evaluate, adapt, export and withdraw. All open it through predict.py's Predictor,
but for withdraw.

May import: common, datasets, strategies, server_app, client_app, report.
"""
