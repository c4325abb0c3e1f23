"""The ClientApp. app.py hands each message to train.py, evaluate.py, evidence.py, site_head.py or study.py.

May import: common, datasets, strategies.
"""
