"""Parameters with one row per task, for methods that condition on the task."""

import torch
from torch import Tensor, nn

from fedshift.common.method import Tensors


class TaskTable(nn.Module):
    """`newest` is saved with the weights, so a model knows by itself how many tasks it has seen."""

    newest: Tensor
    task_axes = {"rows": 0}

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(rows)
        self.register_buffer("newest", torch.tensor(0))

    def forward(self, task: int | None = None) -> Tensor:
        return self.rows[self.newest if task is None else task]


def open_task(weights: Tensors, table: str, task: int) -> None:
    """Make `task` the newest of the named table. Its row starts as a copy of the one before."""
    weights[f"{table}.newest"] = torch.tensor(task)
    if task:
        weights[f"{table}.rows"][task] = weights[f"{table}.rows"][task - 1]
