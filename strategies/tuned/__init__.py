"""FedTune: gradient training of a backbone, and then closed-form heads on it. See docs/explanation/fedtune.md.

May import: common.method, strategies.closed_form.
"""
