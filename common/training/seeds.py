"""Every random draw derives from the run's seed and from names for the occasion of the draw."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*names: int | str) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(names).encode()).digest()[:8]) >> 1


def generator(*names: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*names))


@contextmanager
def seeded(*names: int | str) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put their CPU states back afterwards."""
    seed = derive(*names)
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
