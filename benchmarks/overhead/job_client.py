"""Stock Flower's client, as its PyTorch quickstart writes one, without the training."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

app = ClientApp()


def network() -> nn.Module:
    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)


@app.train()
def train(message: Message, context: Context) -> Message:
    model = network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    with torch.no_grad():  # Flower would send equal arrays only once.
        for parameter in model.parameters():
            parameter.add_(torch.rand(()))
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)
