"""The common settings, in groups. scripts/reference.py writes their reference page from them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, field_validator

from fedshift.common.config.options import Limit, Role, SettingGroup, setting, split_names

Augment = Literal["none", "crop", "crop-flip"]
Rate = Annotated[float, Limit(1000)]
_OPERATIONAL = Role.RESUME, Role.SAME_ROW


class WhatRuns(SettingGroup):
    """What runs."""

    method: str = setting(..., "A [method](methods.md), or `my_file.py:MyMethod`.", *_OPERATIONAL)
    scenario: str | None = setting(None, "The [scenario](scenarios.md); by default the method's own.", Role.SAME_ROW)
    dataset: str = setting(..., "`demo`, `folder`, or a [catalogue](data.md#the-catalogue) name.", Role.SAME_ROW)
    data: str | None = setting(None, "The [images](data.md): folders, an archive or a manifest.", *_OPERATIONAL)
    preset: Literal["cpu", "paper"] = setting(..., "`cpu` or `paper`.", Role.KEPT)
    domains: tuple[str, ...] = setting((), "Which domains to use, in order; by default all.", Role.SAME_ROW)
    seed: int = setting(0, "Decides the clients, batches and weights.", Role.KEPT, Role.SAME_ROW, ge=0, lt=2**63)

    _split_domains = field_validator("domains", mode="before")(split_names)


class Execution(SettingGroup):
    """Where and how it runs."""

    engine: Literal["processes", "ray", "inline", "deployment"] = setting(
        "processes",
        "The [engine](../guides/runs.md#engines): also `ray` or `inline`. `fedshift deploy run` sets `deployment`.",
        *_OPERATIONAL,
    )
    ray_address: str | None = setting(
        None, "Simulate on [this Ray cluster](speed.md#more-than-one-machine). It implies `engine=ray`.", *_OPERATIONAL
    )
    sites: tuple[str, ...] = setting((), "The sites of a [deployed](deployment.md) run; by default all.", Role.SAME_ROW)
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "`cpu`, `cuda`, or `auto`, which warns and uses the CPU if no GPU works.", Role.SITE, *_OPERATIONAL
    )
    workers: Annotated[Annotated[int, Field(ge=1)] | Literal["auto"], Limit(4096)] = setting(
        "auto", "Clients that train at once; `auto` fills the cores, memory and [GPUs](speed.md#gpus).", *_OPERATIONAL
    )
    threads: Annotated[int, Limit(1024)] = setting(
        1, "CPU threads per client. In adaptation the default is the cores, up to 4.", Role.SITE, *_OPERATIONAL, ge=1
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "fp32", "`fp32`, `bf16` or `auto`. Many methods [default to `auto`](speed.md#precision).", Role.RESUME
    )
    compile: bool = setting(False, "[Compile](speed.md#gpus) the backbone's blocks.", *_OPERATIONAL)
    round_timeout: Annotated[float, Limit(1e12)] = setting(
        86_400,
        "Seconds to wait for the replies of one stage. Deployed: 3600, for a site that makes no progress.",
        *_OPERATIONAL,
        gt=0,
    )
    quorum: float = setting(
        0.0, "The share of the clients that must reply; deployed, 0.5. One always must.", *_OPERATIONAL, ge=0, le=1
    )
    allow_crashes: bool = setting(
        False, "A simulation goes on without a client that raised an error. True if you set `quorum`.", *_OPERATIONAL
    )
    eval_every: int = setting(0, "Also score every N rounds. It changes no weight.", *_OPERATIONAL, ge=0)
    tracker: Literal["tensorboard", "mlflow", "wandb"] | None = setting(
        None, "Also log each round [to this tracker](../guides/runs.md#trackers).", *_OPERATIONAL
    )
    tensorboard: bool = setting(False, "Short for `tracker=tensorboard`.", *_OPERATIONAL)
    allow_per_image: bool = setting(
        False, "Consent to a method that sends values describing single images.", Role.SITE, *_OPERATIONAL
    )
    accept_code: str | None = setting(
        None, "The hash of [edited code](../guides/runs.md#resuming) with which a run may go on.", *_OPERATIONAL
    )
    keep_contributions: bool = setting(
        True, "A closed-form run keeps each site's sums, so that it can be [withdrawn](lifecycle.md).", *_OPERATIONAL
    )
    min_shard: int = setting(
        0, "A client with fewer images withholds them. A real site has a limit of its own too.", ge=0
    )

    _split_sites = field_validator("sites", mode="before")(split_names)

    @property
    def deployed(self) -> bool:
        return self.engine == "deployment"


class Network(SettingGroup):
    """The network and its input."""

    backbone: str = setting(..., "A [backbone](backbones.md): a name, a folder, or `my_file.py:factory`.", min_length=1)
    backbone_width: Annotated[int, Limit(1024)] = setting(
        64, "The width of ResNet10's first stage, or the filters of `random-conv`.", Role.KEPT, ge=1
    )
    trainable_blocks: NonNegativeInt | Literal["all"] = setting(
        "all", "`all`, or how many of the last blocks train. A number also freezes the stem.", Role.KEPT
    )
    lora_rank: Annotated[int, Limit(1024)] = setting(
        0, "Train [adapters](backbones.md#low-rank-adapters) of this rank in those blocks; 0 for none.", Role.KEPT, ge=0
    )
    copy_size: int = setting(
        0,
        "Keep the backbone frozen, and train [a copy](backbones.md#a-copy-that-trains) beside it, on images of this "
        "side; 0 for none.",
        Role.KEPT,
        ge=0,
        le=2048,
    )
    readout: Literal["last", "mixed", "wide"] = setting(
        "last",
        "The [features](backbones.md#the-readout): the `last` block's, `mixed` from two blocks of a transformer, "
        "or `wide`, which is both.",
        Role.KEPT,
    )
    added_blocks: Annotated[int, Limit(24)] = setting(
        0, "How many [small blocks](backbones.md#the-readout) train on top of a mixed or wide readout.", Role.KEPT, ge=0
    )
    mirror: bool = setting(True, "`random-conv` treats an image and its mirror image alike. Not on digits.", Role.KEPT)
    cache_frozen: bool = setting(True, "Keep the frozen blocks' output on disk when `augment=none`.", Role.SAME_ROW)
    cache_precision: Literal["auto", "bf16", "fp32", "plain"] = setting(
        "auto",
        "How that output is [computed](backbones.md#frozen-blocks): `auto`, `bf16`, `fp32` or `plain`.",
        Role.KEPT,
    )
    image_size: int = setting(
        ...,
        "The side of the input. A preset's is moved to a size that the backbone takes.",
        Role.KEPT,
        ge=8,
        le=2048,
    )
    augment: Augment = setting(
        "crop-flip",
        "`none`, `crop` or `crop-flip`. Up to 64 px an image is padded by an eighth and cropped; above, it is cropped "
        "from 256/224 of the size.",
        Role.KEPT,
    )


class Training(SettingGroup):
    """Training at a client."""

    rounds: int = setting(..., "Rounds per task.", ge=1)
    local_epochs: int = setting(..., "Passes over a client's images in a round.", ge=1)
    steps_per_epoch: int = setting(0, "A cap on the steps of each pass; 0 for none.", ge=0)
    batch_size: int = setting(..., "Images per step.", ge=2)
    optimizer: Literal["sgd", "adamw"] = setting("sgd", "`sgd` or `adamw`. It starts afresh in each round.")
    lr: Rate = setting(..., "The learning rate. With `adamw` it is 0.001, unless you set it.", gt=0)
    lr_schedule: Literal["constant", "cosine", "step"] = setting(
        "constant",
        "How `lr` falls over a task's rounds: not at all, along half a `cosine` wave, or in a `step` to a tenth at "
        "half and again at three quarters of them.",
    )
    backbone_lr_scale: Rate = setting(1.0, "Multiplies `lr` for the backbone.", ge=0)
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's β₁.", ge=0, lt=1)
    weight_decay: Rate = setting(..., "The optimiser's weight decay.", ge=0)
    clip_norm: float = setting(0.0, "A cap on the gradient's norm; 0 for none.", ge=0)


class RareClasses(SettingGroup):
    """Rare classes, probabilities and evidence."""

    class_weight: Literal["none", "balanced"] = setting(
        "none", "`balanced` makes every class [count equally](study.md#rare-classes) in training.", Role.KEPT
    )
    calibration: float = setting(
        0.0,
        "Hold out this share of the training images, and [calibrate](study.md#probabilities) on them. "
        "A domain with validation images of its own uses those.",
        Role.KEPT,
        ge=0,
        lt=1,
    )
    sensitivity: float | None = setting(
        None,
        "With two classes: the share of the positive one [to find](decisions.md#within-a-run), such as 0.9."
        " It sets `calibration=0.2`.",
        gt=0,
        le=1,
    )
    positive_class: str | None = setting(
        None, "The class that `sensitivity` is for. By default it is the disease, if the names tell."
    )
    evidence: bool = setting(
        False,
        "Gather [evidence without labels](adapting.md#evidence-without-labels) at the end. True in adaptation.",
        *_OPERATIONAL,
    )


class Privacy(SettingGroup):
    """Privacy."""

    secure_aggregation: bool | Literal["auto"] = setting(
        False,
        "`true` lets the server learn [only sums](privacy.md#secure-aggregation) over several clients. "
        "`auto`, the default of a deployment, masks what can be masked, and names the rest.",
    )
    min_group: int = setting(2, "The fewest clients that such a sum may be over; deployed, 3.", ge=2)
    clear: tuple[str, ...] = setting((), "Records, or `scores`, that go to the server unmasked all the same.")
    epsilon: Annotated[float | None, Limit(1000, least=0.001)] = setting(
        None, "The ε of [differential privacy](privacy.md#differential-privacy) for the whole run.", Role.KEPT, gt=0
    )
    delta: Annotated[float, Limit(least=1e-15)] = setting(1e-5, "Its δ.", Role.KEPT, gt=0, lt=1)
    privacy_unit: Literal["image", "group"] | None = setting(
        None, "What it protects: an `image` or a `group`; by default groups, if the data has any.", Role.KEPT
    )

    _split_clear = field_validator("clear", mode="before")(split_names)


class Supervised(SettingGroup):
    """When every domain has labels."""

    token_width: Annotated[int, Limit(4096)] = setting(
        256, "The width of the default network's tokens; 64 under `cpu`.", Role.KEPT, ge=4, multiple_of=4
    )
    test_fraction: float = setting(0.2, "The test split of a domain that has none.", Role.KEPT, gt=0, lt=1)
    split_seed: int = setting(0, "Decides that split. `seed` does not move it.", Role.KEPT, ge=0)
    validation: float = setting(
        0.0,
        "For tuning: hold out this share of the training images, and score on them instead of the test images. "
        "A domain with validation images of its own is scored on those.",
        Role.KEPT,
        ge=0,
        lt=1,
    )
    folds: Annotated[int | None, Limit(100)] = setting(
        None, "Deal each domain's images into this many folds, whatever split they have.", Role.KEPT, ge=2
    )
    fold: int = setting(1, "The fold that is then the test split.", Role.KEPT, ge=1)


class Clients(SettingGroup):
    """Who holds a labelled domain's images, and who trains."""

    clients_per_domain: Annotated[int | None, Limit(100_000)] = setting(
        None, "Cut each domain into [this many clients](scenarios.md#several-clients-to-a-domain).", ge=1
    )
    label_skew: Annotated[float | None, Limit(1e9, least=1e-3)] = setting(
        None, "The α of the Dirichlet distribution by which they share each class. Lower is more uneven.", gt=0
    )
    partitioner: str | None = setting(
        None, "In place of that, a [partitioner of Flower Datasets](scenarios.md#flower-datasets).", min_length=1
    )
    clients_per_round: int | None = setting(
        None, "Clients sampled in each round. Cross-silo: all. Incremental: 10, or 5 on Office-Caltech10.", ge=1
    )
    hold_out: str | None = setting(
        None, "A site or a domain that never trains, and is scored on all its images.", Role.SAME_ROW, min_length=1
    )


class Arrivals(SettingGroup):
    """How domains arrive, and are cut into shards."""

    order: int = setting(1, "2 takes the catalogue's second order of domains.", Role.SAME_ROW, ge=1, le=2)
    clients: Annotated[int, Limit(100_000)] = setting(20, "Clients at first; 10 on Office-Caltech10.", ge=1)
    new_clients: Annotated[int, Limit(100_000)] = setting(2, "Clients added with each task; 1 there.", ge=0)
    transition: float = setting(0.8, "The share of existing clients that receive the new domain.", ge=0, le=1)
    retain: Literal["previous", "none", "all"] = setting(
        "previous", "What those clients keep: their `previous` shard, `none`, or `all`."
    )
    concentration: Annotated[float, Limit(1e9, least=1e-3)] = setting(
        1.0, "Of the Dirichlet distribution of shard sizes. Lower is more uneven.", gt=0
    )
    score_ahead: bool = setting(
        False, "After each task, also score the domains that are [yet to come](scenarios.md#transfer).", Role.SAME_ROW
    )
    init_from: str | None = setting(None, "The run that this one [continues](lifecycle.md#adding-a-domain).")
    earlier_domains: tuple[str, ...] = setting((), "The domains that this run has learnt.", Role.INTERNAL)
    earlier_classes: tuple[str, ...] = setting((), "Its classes.", Role.INTERNAL)
    growing_classes: bool = setting(
        True, "A class [arrives](lifecycle.md#new-classes) with the first domain that has it.", Role.SAME_ROW
    )
    deal_classes: bool = setting(False, "Deal a benchmark's classes out evenly, so that each task brings new ones.")
    class_tasks: tuple[int, ...] = setting(
        (), "The task in which each class arrives, if they differ.", Role.INTERNAL, Role.SAME_ROW
    )

    def awaited(self, task: int) -> list[bool]:
        """For each class, whether it has yet to arrive in that task. Empty if all come with the first."""
        return [arrival > task for arrival in self.class_tasks]


class Silos(SettingGroup):
    """What sites that train together have of their own."""

    remeasure: bool = setting(
        False,
        "A site that keeps its own BatchNorm statistics measures them afresh for each global model that it scores.",
    )
    site_heads: bool = setting(False, "Each site also fits [a head of its own](study.md#a-head-for-each-site).")
    study: int | None = setting(
        None, "In the one run of `fedshift compare`: how many `folds` it scores.", Role.INTERNAL, Role.RESUME, ge=1
    )
    pooled: bool = setting(False, "In a simulation: one client trains on all the images, as if sites could share them.")


class Target(SettingGroup):
    """The target."""

    target: str | None = setting(None, "The domain without labels.", Role.SAME_ROW)
    target_lr: Rate = setting(1e-2, "The target's `lr`. Its SGD has Nesterov momentum.", gt=0)
    target_backbone_lr_scale: Rate = setting(0.1, "The target's `backbone-lr-scale`; 0.01 under `cpu`.", ge=0)
    target_weight_decay: Rate = setting(1e-3, "The target's `weight-decay`.", ge=0)
    closed_form_start: bool = setting(
        False, "A gradient method [begins from](adapting.md#the-recipe) the sources' closed-form head."
    )
    even_target: bool = setting(
        False, "The target [debiases its pseudo-labels](adapting.md#the-recipe), and draws their classes evenly."
    )
    fall_back: bool = setting(
        False, "Deliver the adapted model only if [the evidence](adapting.md#falling-back) is for it.", *_OPERATIONAL
    )


class TargetKnowledge(SettingGroup):
    """What the target knows of its images."""

    target_shares: tuple[str, ...] = setting(
        (),
        "Its rough [class shares](adapting.md#if-the-target-knows-more), as in `benign:70,malignant:30`.",
        Role.SITE,
        *_OPERATIONAL,
    )
    target_labels: str | None = setting(
        None,
        "A table with [a few of its labels](adapting.md#if-the-target-knows-more), in the columns path and label.",
        Role.SITE,
        *_OPERATIONAL,
    )

    _split_shares = field_validator("target_shares", mode="before")(split_names)
