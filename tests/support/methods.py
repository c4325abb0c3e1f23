"""Methods that use hooks which the guide shows, and no built-in method needs."""

import torch
from torch.nn import functional as F

from fedshift.common.method import AdaptationClient, AdaptationMethod, AdaptationServer, Sent, Stage, Update, average


class PriorClient(AdaptationClient):
    def file_index(self):
        shares = self.data.outputs(self.model).softmax(1).mean(0)
        return Update(self.name, len(self.data), {"prior": {"shares": shares}})

    def loss(self, batch):
        return F.cross_entropy(self.model(batch.x) + self.received["prior"]["shares"].log(), batch.y)


class PriorServer(AdaptationServer):
    def begin_task(self):
        classes = len(self.setup.classes)
        self.state["prior"] = {"shares": torch.full((classes,), 1 / classes)}

    def stages(self):
        return [Stage("train", to="sources"), Stage("survey", to="target")]

    def broadcast(self):
        return self.state

    def expected(self, client):
        return self.state if self.turn.stage == "survey" else super().expected(client)

    def aggregate(self, updates):
        if self.turn.stage == "train":
            return average([update.weights for update in updates])
        self.state["prior"] = average([self.state["prior"], updates[0].records["prior"]], [0.9, 0.1])
        return None


class Prior(AdaptationMethod):
    """It declares no stage, and uses `expected`, `aggregate` and `sends` instead."""

    server = PriorServer
    client = PriorClient
    sends = {"prior": Sent("the mean predicted probability of each class")}
