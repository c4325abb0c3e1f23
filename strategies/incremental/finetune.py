"""Finetune: cross-entropy and federated averaging, with nothing against forgetting.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.
"""

from fedshift.common.method import IncrementalMethod


class Finetune(IncrementalMethod):
    """Federated averaging, with nothing against forgetting."""

    name = "finetune"
    mixed_precision = True
