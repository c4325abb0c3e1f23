"""Datasets known by name: their domains in the papers' order, and the settings that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedshift.common.errors import UserError, suggest


@dataclass(frozen=True)
class Entry:
    domains: tuple[str, ...] = ()
    # Keyed by "<scenario>" or "<scenario>/<preset>"; the second overrides the first.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


_TINY = {"backbone": "resnet10", "backbone-width": 8, "image-size": 16, "augment": "none", "batch-size": 16}

CATALOGUE = {
    "folder": Entry(),
    "demo": Entry(
        domains=("plain", "slanted", "tinted", "grainy"),
        settings={
            "incremental": {"augment": "crop"},
            "incremental/cpu": {
                **_TINY,
                "token-width": 32,
                "clients": 4,
                "clients-per-round": 4,
                "new-clients": 1,
                "rounds": 5,
                "local-epochs": 2,
            },
            "adaptation": {"augment": "crop"},
            "adaptation/cpu": {
                **_TINY,
                "batch-size": 32,
                "threads": 1,
                "rounds": 8,
                "local-epochs": 1,
                "steps-per-epoch": 0,
                "lr": 0.02,
                "target-lr": 0.01,
                "target-backbone-lr-scale": 1.0,
            },
        },
    ),
    "office-caltech10": Entry(
        domains=("amazon", "caltech", "webcam", "dslr"),
        settings={
            "incremental": {"clients": 10, "clients-per-round": 5, "new-clients": 1},
            "incremental/paper": {"lr": 0.06, "image-size": 32},
        },
    ),
    "pacs": Entry(
        domains=("photo", "cartoon", "sketch", "art_painting"),
        settings={"incremental/paper": {"image-size": 224}},
    ),
}


def entry(name: str) -> Entry:
    if name not in CATALOGUE:
        raise UserError(f"Unknown dataset '{name}'. {suggest(name, CATALOGUE)} For your own images, give --data alone.")
    return CATALOGUE[name]
