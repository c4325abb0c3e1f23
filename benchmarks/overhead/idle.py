"""A fedshift method that sends the same 20 MB model both ways whatever the backbone, and trains nothing."""

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

from fedshift.common.method import Client, IncrementalMethod, Setup, Trunk, Update


class Ballast(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes, self.network = classes, ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros(len(x), self.classes)


class IdleClient(Client):
    def train(self) -> Update:
        next(self.data.in_order(10))  # so that the images and the frozen blocks must be at hand
        with torch.no_grad():  # Flower would send equal arrays only once.
            for parameter in self.model.parameters():
                parameter.add_(torch.rand(()))
        return self.update()


class Idle(IncrementalMethod):
    client = IdleClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return Ballast(len(setup.classes))
