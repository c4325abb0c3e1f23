"""All the common settings as one object with flat keys."""

from fedshift.common.config.groups import (
    Arrivals,
    Clients,
    Execution,
    Network,
    Privacy,
    RareClasses,
    Silos,
    Supervised,
    Target,
    TargetKnowledge,
    Training,
    WhatRuns,
)
from fedshift.common.config.options import Role, SettingGroup, roles_of
from fedshift.common.config.reading import Reading

SCRATCH_BACKBONE = "resnet10"
RANDOM_BACKBONE = "random-conv"
DEFAULT_BACKBONE = "facebook/dinov2-small"

IN_EVERY_SCENARIO: tuple[type[SettingGroup], ...] = (
    WhatRuns,
    Reading,
    Network,
    Training,
    RareClasses,
    Privacy,
    Execution,
)


class Settings(
    TargetKnowledge,
    Target,
    Silos,
    Arrivals,
    Clients,
    Supervised,
    Execution,
    Privacy,
    RareClasses,
    Training,
    Network,
    Reading,
    WhatRuns,
):
    """The settings of the scenarios that a run is not in are switched off."""

    @property
    def caches_frozen(self) -> bool:
        """Whether each image goes through frozen blocks only once, so that nothing else needs its pixels."""
        has_frozen_blocks = self.trainable_blocks != "all" or self.backbone == RANDOM_BACKBONE or self.copy_size > 0
        return self.cache_frozen and self.augment == "none" and has_frozen_blocks


def keys_with(role: Role) -> set[str]:
    return {key for key, roles in roles_of(Settings).items() if role in roles}


def is_pretrained(backbone: str) -> bool:
    return backbone not in (SCRATCH_BACKBONE, RANDOM_BACKBONE)
