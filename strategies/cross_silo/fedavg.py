"""FedAvg: every site trains a backbone with a linear head, and the server averages them by their images.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.
"""

from torch import nn

from fedshift.common.method import IncrementalMethod, LinearNet, Setup, Trunk
from fedshift.strategies.cross_silo.private_fedavg import PrivateFedAvg


class FedAvg(IncrementalMethod):
    """Federated averaging of a backbone and a linear head."""

    name = "fedavg"
    scenario = "cross-silo"
    mixed_precision = True
    presets = {"mixed": {"lr": 0.003}}
    private = PrivateFedAvg

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return LinearNet(trunk, len(setup.classes))
