"""Tables, figures and pages from finished runs.

May import: common, datasets, strategies, client_app, api, model.
"""
