"""From a model's outputs for frames to those for their files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedshift.datasets.images.frames import file_and_frame, first_rows


def by_file(paths: Sequence[Path], values: Tensor) -> tuple[list[Path], Tensor]:
    """The files, and for each the mean of its frames' rows of `values`."""
    first, member, sizes = np.unique(first_rows(list(map(str, paths))), return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(first), *values.shape[1:]).cpu().index_add_(0, torch.from_numpy(member), values.cpu())
    means = sums / torch.from_numpy(sizes).reshape(-1, *[1] * (values.ndim - 1))
    return [Path(file_and_frame(str(paths[row]))[0]) for row in first], means
