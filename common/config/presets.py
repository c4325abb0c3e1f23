"""The `paper` and `cpu` presets of both scenarios."""

from typing import Any

from fedshift.common.config.catalogue import entry
from fedshift.common.config.settings import SCRATCH_BACKBONE, Scenario, is_pretrained
from fedshift.common.errors import UserError, suggest
from fedshift.common.machine import cores

_PRESETS: dict[str, dict[str, Any]] = {
    "incremental/paper": {
        "backbone": SCRATCH_BACKBONE,
        "image-size": 32,
        "rounds": 30,
        "local-epochs": 20,
        "batch-size": 64,
        "lr": 0.03,
        "weight-decay": 1e-5,
    },
    "incremental/cpu": {
        "backbone": SCRATCH_BACKBONE,
        "backbone-width": 16,
        "token-width": 64,
        "image-size": 32,
        "rounds": 10,
        "local-epochs": 4,
        "batch-size": 32,
        "lr": 0.03,
        "clip-norm": 1.0,
        "weight-decay": 1e-5,
    },
    "adaptation/paper": {
        "backbone": "vit-s16",
        "image-size": 224,
        "rounds": 70,
        "local-epochs": 1,
        "steps-per-epoch": 100,
        "batch-size": 64,
        "lr": 1e-3,
        "weight-decay": 1e-4,
    },
    "adaptation/cpu": {
        "backbone": "facebook/dinov2-small",
        "backbone-width": 16,
        "image-size": 32,
        "rounds": 8,
        "local-epochs": 1,
        "steps-per-epoch": 12,
        "batch-size": 16,
        "lr": 1e-2,
        "weight-decay": 1e-4,
    },
}

# What changes when the backbone is pretrained. Without augmentation, its frozen blocks run once per image.
_PRETRAINED: dict[str, dict[str, Any]] = {
    "incremental/paper": {"image-size": 224, "backbone-lr-scale": 0.01},
    "incremental/cpu": {"image-size": 168, "augment": "none", "trainable-blocks": 0, "backbone-lr-scale": 0.01},
    "adaptation/paper": {},
    "adaptation/cpu": {
        "image-size": 168,
        "augment": "none",
        "trainable-blocks": 2,
        "backbone-lr-scale": 0.01,
        "target-backbone-lr-scale": 0.01,
    },
}


def preset_values(scenario: Scenario, preset: str, dataset: str, backbone: str | None) -> dict[str, Any]:
    """The values that a preset gives on a dataset. `backbone` is the user's choice, if there is one."""
    key = f"{scenario}/{preset}"
    if key not in _PRESETS:
        raise UserError(f"Unknown preset '{preset}'. {suggest(preset, ['cpu', 'paper'])}")
    described = entry(dataset)
    # Incremental clients train side by side. A target trains alone, so it gets more than one core.
    values: dict[str, Any] = {"threads": 1 if scenario == "incremental" else min(cores(), 4)}
    values |= {"domains": described.domains, **_PRESETS[key]}
    values |= {**described.settings.get(scenario, {}), **described.settings.get(key, {})}
    if is_pretrained(backbone or values["backbone"]):
        values |= _PRETRAINED[key]
    return values
