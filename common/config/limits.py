"""Refusing settings that would end in an overflow or exhaust the memory, before any work is done."""

from pydantic import BaseModel

from fedshift.common.config.options import Limit, dashed
from fedshift.common.config.settings import SCRATCH_BACKBONE, Settings
from fedshift.common.errors import UserError

_WIDEST_RESNET = 512  # It then has 300 million weights.
_LARGEST_FLOAT = 1e30  # Training is in float32, which ends at 3e38.


def refuse_excess(settings: Settings, options: BaseModel) -> None:
    if settings.backbone == SCRATCH_BACKBONE:
        _check("backbone-width", settings.backbone_width, Limit(_WIDEST_RESNET))
    for group in (settings, options):
        for name, field in type(group).model_fields.items():
            if isinstance(value := getattr(group, name), int | float):
                limits = [limit for limit in field.metadata if isinstance(limit, Limit)]
                _check(dashed(name), value, limits[0] if limits else Limit(_LARGEST_FLOAT))


def _check(key: str, value: float, limit: Limit) -> None:
    if value > limit.most:
        raise UserError(f"{key}={value} is above the limit of {limit.most:g}.")
    if value < limit.least:
        raise UserError(f"{key}={value} is below the limit of {limit.least:g}.")
