"""The settings that every run has, and the base class of a method's own."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

Scenario = Literal["incremental", "adaptation"]
Augment = Literal["none", "crop", "crop-flip"]


def dashed(name: str) -> str:
    return name.replace("_", "-")


def split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class MethodOptions(BaseModel):
    """Base class of a method's own settings. Users spell the field `prompt_length` as `prompt-length`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=dashed, populate_by_name=True, allow_inf_nan=False
    )


class Settings(BaseModel):
    """The common settings, as docs/settings.md describes them. Presets supply those without a default."""

    model_config = MethodOptions.model_config

    # What runs
    method: str
    dataset: str
    data: str | None = None
    preset: Literal["cpu", "paper"]
    domains: tuple[str, ...] = ()
    order: int = Field(1, ge=1, le=2)
    classes: tuple[str, ...] = ()
    split_lists: bool = True
    skip_unreadable: bool = False
    target: str | None = None
    seed: int = Field(0, ge=0, lt=2**63)

    # The run that this one continues. The other two are read from it, and kept so that this run stands alone.
    init_from: str | None = None
    earlier_domains: tuple[str, ...] = ()
    earlier_classes: tuple[str, ...] = ()

    # Where and how it runs
    engine: Literal["ray", "inline", "deployment"] = "ray"
    sites: tuple[str, ...] = ()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    ray_address: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "fp32"
    compile: bool = False
    threads: int = Field(1, ge=1)
    round_timeout: float = Field(86_400, gt=0)
    quorum: float = Field(0.0, ge=0, le=1)
    eval_every: int = Field(0, ge=0)
    tensorboard: bool = False
    allow_per_image: bool = False
    min_shard: int = Field(0, ge=0)

    # The network and its input
    backbone: str = Field(min_length=1)
    backbone_width: int = Field(64, ge=1)
    trainable_blocks: NonNegativeInt | Literal["all"] = "all"
    mirror: bool = True
    cache_frozen: bool = True
    token_width: int = Field(256, ge=4, multiple_of=4)
    image_size: int = Field(ge=8, le=2048)
    augment: Augment = "crop-flip"

    # Local training
    rounds: int = Field(ge=1)
    local_epochs: int = Field(ge=1)
    steps_per_epoch: int = Field(0, ge=0)
    batch_size: int = Field(ge=2)
    lr: float = Field(gt=0)
    backbone_lr_scale: float = Field(1.0, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(ge=0)
    clip_norm: float = Field(0.0, ge=0)

    # The incremental protocol
    clients: int = Field(20, ge=1)
    clients_per_round: int = Field(10, ge=1)
    new_clients: int = Field(2, ge=0)
    transition: float = Field(0.8, ge=0, le=1)
    retain: Literal["previous", "none", "all"] = "previous"
    concentration: float = Field(1.0, gt=0)
    test_fraction: float = Field(0.2, gt=0, lt=1)
    split_seed: int = Field(0, ge=0)
    validation: float = Field(0.0, ge=0, lt=1)

    # The target's optimiser
    target_lr: float = Field(1e-2, gt=0)
    target_backbone_lr_scale: float = Field(0.1, ge=0)
    target_weight_decay: float = Field(1e-3, ge=0)

    _split_names = field_validator("domains", "classes", "sites", mode="before")(split_names)


ONLY_IN: dict[Scenario, frozenset[str]] = {
    "incremental": frozenset(
        {
            "order",
            "init-from",
            "earlier-domains",
            "earlier-classes",
            "token-width",
            "clients",
            "clients-per-round",
            "new-clients",
            "transition",
            "retain",
            "concentration",
            "test-fraction",
            "split-seed",
            "validation",
        }
    ),
    "adaptation": frozenset({"target", "target-lr", "target-backbone-lr-scale", "target-weight-decay"}),
}

# These may change when a run is resumed. The checkpoint itself vouches for the method and the images.
OPERATIONAL = frozenset(
    {"method", "data", "engine", "device", "workers", "threads", "round-timeout", "eval-every", "allow-per-image"}
    | {"quorum", "ray-address", "precision", "compile", "tensorboard"}
)

SCRATCH_BACKBONE = "resnet10"
RANDOM_BACKBONE = "random-conv"


def is_pretrained(backbone: str) -> bool:
    return backbone not in (SCRATCH_BACKBONE, RANDOM_BACKBONE)


def keys_of(model: type[BaseModel]) -> set[str]:
    return {dashed(name) for name in model.model_fields}


def common_keys(scenario: Scenario) -> set[str]:
    """The common settings that mean something in a scenario."""
    return keys_of(Settings).difference(*(keys for other, keys in ONLY_IN.items() if other != scenario))
