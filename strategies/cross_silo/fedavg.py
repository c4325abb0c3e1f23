"""FedAvg: every site trains a backbone with a linear head, and the server averages them by their images.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", AISTATS 2017.
"""

from collections import OrderedDict

from torch import nn

from fedshift.common.method import IncrementalMethod, Setup, Trunk


class Network(nn.Sequential):
    class_axes = {"head.weight": 0, "head.bias": 0}


class FedAvg(IncrementalMethod):
    """Federated averaging of a backbone and a linear head."""

    name = "fedavg"
    scenario = "cross-silo"
    mixed_precision = True
    presets = {"mixed": {"lr": 0.003}}

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Network(OrderedDict(trunk=trunk, head=nn.Linear(trunk.width, len(setup.classes))))
