"""A client's part in an adaptation outside its rounds: the sums for the start, and the choice of a model.

May import: common, datasets, client_app.
"""
