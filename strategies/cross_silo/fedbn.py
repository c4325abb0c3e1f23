"""FedBN: federated averaging in which each site keeps its own BatchNorm layers.

Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization", ICLR 2021.
"""

from torch import nn

from fedshift.common.method import UserError
from fedshift.strategies.cross_silo.fedavg import FedAvg


class FedBN(FedAvg):
    """Federated averaging of all but the BatchNorm layers, which stay at each site."""

    name = "fedbn"
    presets = {
        "cpu": {"remeasure": True},  # The paper does not.
        "cpu/folder": {"backbone": "resnet10"},  # The default backbone has no BatchNorm.
        "pretrained": {"trainable-blocks": 2},
    }

    def local_weights(self, model: nn.Module) -> list[str]:
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm2d)}
        if not layers:
            raise UserError("fedbn needs BatchNorm layers that train. Use a ResNet, with trainable-blocks=1 or more.")
        return [f"{name}.{key}" for name, layer in layers.items() for key in layer.state_dict()]
