"""trained.safetensors: a hash of each image whose label a model has learnt from, by domain. It holds no names."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch

from fedshift.common.storage.tensor_files import load_groups, save_groups

Hashes = dict[str, list[int]]  # of decoded pixels


def load_trained(path: Path) -> Hashes:
    groups = load_groups(path)[0] if path.exists() else {}
    return {domain: group["hashes"].numpy().view(np.uint64).tolist() for domain, group in groups.items()}


def save_trained(path: Path, *parts: Mapping[str, Collection[int]]) -> None:
    """Of all these parts together."""
    groups = {}
    for domain in sorted(set().union(*parts)):
        hashes = sorted({each for part in parts for each in part.get(domain, ())})
        groups[domain] = {"hashes": torch.from_numpy(np.array(hashes, dtype=np.uint64).view(np.int64))}
    save_groups(path, groups)
