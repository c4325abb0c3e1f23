"""The methods that take no gradient step: clients send sums of features once, and the server solves for the head.

May import: common.method.
"""
