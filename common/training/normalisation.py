"""Measuring a site's own BatchNorm statistics for the global weights."""

from collections.abc import Collection

import torch
from torch import nn

from fedshift.common.training.images import Images
from fedshift.common.training.seeds import seeded

_ENOUGH = 2048  # images


@torch.no_grad()
def measure_statistics(model: nn.Module, local: Collection[str], images: Images) -> None:
    """Estimate those running statistics that are among the `local` weights from the images. No label is used."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and f"{name}.running_mean" in local
    ]
    if not layers or len(images) < 2:
        return
    model.eval()
    for layer in layers:
        layer.reset_running_stats()
        layer.train()
    seen = 0
    with seeded("statistics"):
        for batch in images.sample(_ENOUGH).in_order():  # Shuffled, since files are sorted by class.
            if len(batch.x) > 1:
                seen += len(batch.x)
                for layer in layers:
                    layer.momentum = len(batch.x) / seen
                model(batch.x)
    model.eval()
