"""Trying a backbone as training will use it, so that a fault stops a run before it begins."""

import copy

import torch
from torch import Tensor

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.models.backbone import Backbone
from fedshift.common.training.seeds import seeded


def try_backbone(backbone: Backbone, settings: Settings) -> None:
    """One step on two images, in training mode. It works on a copy, so no weight or statistic changes."""
    trunk = copy.deepcopy(backbone.trunk).train()
    try:
        with seeded("trial"):
            pixels = torch.randint(256, (2, settings.image_size, settings.image_size, 3), dtype=torch.uint8)
            features = trunk(backbone.prepare(pixels))
            if (problem := _problem_with(features, trunk.width)) is None and features.requires_grad:
                features.sum().backward()
    except Exception as error:  # It may be the user's code.
        problem = f"it fails with {type(error).__name__}: {error}"
    if problem:
        raise UserError(
            f"The backbone {settings.backbone} cannot train: on images of {settings.image_size} px, {problem}.\n"
            "Mend that, or keep it frozen with --set trainable-blocks=0."
        )


def _problem_with(features: object, width: int) -> str | None:
    if not isinstance(features, Tensor):
        return f"it gives a {type(features).__name__} in training mode, and not one tensor of features"
    if features.shape != (2, width):
        return f"it gives the shape {tuple(features.shape)} in training mode, and (2, {width}) otherwise"
    return None if features.isfinite().all() else "its features are not finite"
