"""The ClientApp. app.py hands each message to train.py, evaluate.py or evidence.py.

May import: common, datasets, strategies.
"""
