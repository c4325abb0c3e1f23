"""What every contender of speed.py shares: the network, the shards, and how a client trains. It needs no fedshift."""

import gc
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

EPOCHS, BATCH, LR, MOMENTUM = 2, 32, 0.03, 0.9
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.GroupNorm(8, outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class Network(nn.Sequential):
    """ResNet10 of widths 16 to 128. It has GroupNorm, because pfl averages no buffers."""

    def __init__(self) -> None:
        blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2), Block(64, 128, 2)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
        super().__init__(_convolution(3, 16, 3, 1), nn.ReLU(), *blocks, *head)


def is_tuned() -> bool:
    return os.environ["SPEED_TUNED"] == "1"


def precision() -> torch.autocast:
    """Tuned contenders train in the precision that fedshift chooses on this machine."""
    return torch.autocast("cpu", torch.bfloat16, enabled=is_tuned() and os.environ["SPEED_PRECISION"] == "bf16")


@cache
def _spare_the_collector() -> None:
    import torch._dynamo  # noqa: F401  (as the first optimiser would)

    gc.freeze()


def network(model: nn.Module | None = None) -> Any:
    if is_tuned():
        _spare_the_collector()
    layout = torch.channels_last if is_tuned() else torch.contiguous_format
    return (Network() if model is None else model).to(memory_format=layout)


@cache
def arrays() -> dict[str, np.ndarray]:
    """`images`, `labels`, each image's `owners`, and the `schedule` of clients by round, largest first."""
    return dict(np.load(Path(os.environ["SPEED_FOLDER"], "workload.npz")))


def mark_round() -> None:
    """Tell the benchmark that a round has ended."""
    Path(os.environ["SPEED_MARKS"]).write_bytes(b".")


class Shard(torch.utils.data.Dataset):
    def __init__(self, client: int) -> None:
        self.images, self.labels = (arrays()[key][arrays()["owners"] == client] for key in ("images", "labels"))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return _transform()(self.images[index]), self.labels[index]

    def batches(self) -> Iterator[Any]:
        """One epoch. As documented, torchvision augments each image; tuned, the batch is augmented at once."""
        if not is_tuned():
            yield from torch.utils.data.DataLoader(self, BATCH, shuffle=True)
            return
        padded, labels = F.pad(torch.from_numpy(self.images), (0, 0, 4, 4, 4, 4)), torch.from_numpy(self.labels)
        mean, std = torch.tensor([MEAN, STD]).repeat(1, 32) * 255
        for index in torch.randperm(len(self)).split(BATCH):
            rows, columns = torch.randint(9, (2, len(index), 1)) + torch.arange(32)
            columns = torch.where(torch.rand(len(index), 1) < 0.5, columns.flip(1), columns)
            places = (40 * (rows + 40 * index[:, None]))[:, :, None] + columns[:, None, :]
            lines = padded.view(-1, 3).index_select(0, places.flatten()).view(-1, 96).float()
            yield lines.sub_(mean).div_(std).view(-1, 32, 32, 3).permute(0, 3, 1, 2), labels[index]


@cache
def _transform() -> Any:
    from torchvision import transforms as T

    steps = T.ToPILImage(), T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)
    return T.Compose(steps)


def sgd(parameters: Any, lr: float = LR) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr, MOMENTUM, foreach=is_tuned())


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> None:
    optimizer.zero_grad()
    with precision():
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
