"""The workload in pfl, to be started by torchrun."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.pytorch import PyTorchDataDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor
from torch.nn import functional as F
from workload import BATCH, EPOCHS, LR, Network, Shard, arrays, mark_round, network, precision, sgd


class Model(Network):
    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        with precision():
            return F.cross_entropy(self(x), y.long())

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        return {"images": Weighted(len(y), 1)}  # pfl evaluates in its first round; this keeps that free.


class User(PyTorchDataDataset):
    def iter(self, batch_size: int | None) -> Iterator[Any]:
        return self.raw_data.batches()


class Mark(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics: Any, model: Any, *, central_iteration: int) -> Any:
        if os.environ["RANK"] == "0":
            mark_round()
        return False, Metrics()


def main() -> None:
    schedule, module = arrays()["schedule"], network(Model())
    model = PyTorchModel(module, sgd, torch.optim.SGD(module.parameters(), 1.0))
    sampler = itertools.cycle(schedule.flatten().tolist()).__next__
    sizes = dict(enumerate(np.bincount(arrays()["owners"]).tolist()))  # With these, pfl balances its processes.
    users = FederatedDataset(lambda client: User(Shard(client)), sampler, user_id_to_weight=sizes)
    FederatedAveraging().run(
        NNAlgorithmParams(len(schedule), len(schedule) + 1, schedule.shape[1], None),
        SimulatedBackend(users, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(local_num_epochs=EPOCHS, local_learning_rate=LR, local_batch_size=BATCH),
        NNEvalHyperParams(BATCH),
        callbacks=[Mark()],
    )


if __name__ == "__main__":
    main()
