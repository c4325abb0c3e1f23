"""The settings that every run has, and the base class of a method's own."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, field_validator

from fedshift.common.config.options import Limit, dashed, split_names
from fedshift.common.config.reading import Reading

Scenario = Literal["incremental", "adaptation"]
Augment = Literal["none", "crop", "crop-flip"]
Rate = Annotated[float, Limit(1000)]


class Settings(Reading):
    """The common settings, as docs/settings.md describes them. Presets supply those without a default."""

    # What runs
    method: str
    dataset: str
    data: str | None = None
    preset: Literal["cpu", "paper"]
    domains: tuple[str, ...] = ()
    order: int = Field(1, ge=1, le=2)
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
    workers: Annotated[Annotated[int, Field(ge=1)] | Literal["auto"], Limit(4096)] = "auto"
    ray_address: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "fp32"
    compile: bool = False
    threads: Annotated[int, Limit(1024)] = Field(1, ge=1)
    round_timeout: Annotated[float, Limit(1e12)] = Field(86_400, gt=0)
    quorum: float = Field(0.0, ge=0, le=1)
    allow_crashes: bool = False
    eval_every: int = Field(0, ge=0)
    tensorboard: bool = False
    allow_per_image: bool = False
    min_shard: int = Field(0, ge=0)

    # The network and its input
    backbone: str = Field(min_length=1)
    backbone_width: Annotated[int, Limit(1024)] = Field(64, ge=1)
    trainable_blocks: NonNegativeInt | Literal["all"] = "all"
    mirror: bool = True
    cache_frozen: bool = True
    token_width: Annotated[int, Limit(4096)] = Field(256, ge=4, multiple_of=4)
    image_size: int = Field(ge=8, le=2048)
    augment: Augment = "crop-flip"

    # Local training
    rounds: int = Field(ge=1)
    local_epochs: int = Field(ge=1)
    steps_per_epoch: int = Field(0, ge=0)
    batch_size: int = Field(ge=2)
    lr: Rate = Field(gt=0)
    backbone_lr_scale: Rate = Field(1.0, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: Rate = Field(ge=0)
    clip_norm: float = Field(0.0, ge=0)

    # The incremental protocol
    clients: Annotated[int, Limit(100_000)] = Field(20, ge=1)
    clients_per_round: int = Field(10, ge=1)
    new_clients: Annotated[int, Limit(100_000)] = Field(2, ge=0)
    transition: float = Field(0.8, ge=0, le=1)
    retain: Literal["previous", "none", "all"] = "previous"
    concentration: Annotated[float, Limit(1e9, least=1e-3)] = Field(1.0, gt=0)
    test_fraction: float = Field(0.2, gt=0, lt=1)
    split_seed: int = Field(0, ge=0)
    validation: float = Field(0.0, ge=0, lt=1)

    # The target's optimiser
    target_lr: Rate = Field(1e-2, gt=0)
    target_backbone_lr_scale: Rate = Field(0.1, ge=0)
    target_weight_decay: Rate = Field(1e-3, ge=0)

    _split_names = field_validator("domains", "sites", mode="before")(split_names)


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
    | {"quorum", "allow-crashes", "ray-address", "precision", "compile", "tensorboard"}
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
