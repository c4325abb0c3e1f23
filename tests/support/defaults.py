"""A fedshift whose defaults are all other than today's, as a later release's might be."""

from typing import Literal, get_args, get_origin

from fedshift.common.config.settings import Settings
from fedshift.common.scenarios import SCENARIOS
from fedshift.strategies import find_method, method_references

# Another valid value for each setting of which a rule cannot make one up.
OTHERS = {
    "layout": "class/domain",
    "ignore": ("*.png",),
    "allow": ("masks",),
    "classes": ("bars", "dots"),
    "group_by": "folder",
    "label_column": "domain",
    "epsilon": 0.5,
    "sensitivity": 0.5,
    "folds": 3,
    "hold_out": "north",
    "token_width": 12,
    "trainable_blocks": 1,
    "pixel_rule": 1,
    "order": 2,
    "ridge": 7.0,
    "adapt_batch_size": 3,
}
# With others, most methods could not begin a run.
NEEDED_BY_NEW_RUNS = (
    "epsilon",
    "secure_aggregation",
    "fold",
    "readout",
    "added_blocks",
    "lora_rank",
    "copy_size",
    "hold_out",
)
KEPT = {"engine", "device", "compile", "tensorboard"}  # Others would need a program or a GPU.


def other_value(name, field):
    if name in OTHERS:
        return OTHERS[name]
    if get_origin(field.annotation) is Literal:
        return next(value for value in get_args(field.annotation) if value != field.default)
    if isinstance(field.default, bool):
        return not field.default
    if isinstance(field.default, int):
        return field.default + 1
    if isinstance(field.default, float):
        return field.default / 2 or 0.25
    return field.default


def change_every_default(monkeypatch, but=()):
    """Of the common settings and the built-in methods' options, in their fields and in every preset."""
    methods = [find_method(name) for name in method_references()]
    for model in {Settings, *(method.options for method in methods)}:
        fields = {name: field for name, field in model.model_fields.items() if name not in {*KEPT, *but}}
        changed = {name: (field, other_value(name, field)) for name, field in fields.items() if not field.is_required()}
        for field, value in changed.values():
            monkeypatch.setattr(field, "default", value)
        for built in ("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"):
            monkeypatch.setattr(model, built, getattr(model, built))  # for the undoing
        model.model_rebuild(force=True)
    other_preset = {"backbone": "random-conv", "backbone-width": 6, "image-size": 24, "rounds": 3, "lr": 0.5}
    for owner in (*SCENARIOS.values(), *methods):
        presets = {name: {**values, **other_preset} for name, values in owner.presets.items()}
        monkeypatch.setattr(owner if isinstance(owner, type) else type(owner), "presets", presets)
