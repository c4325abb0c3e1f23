"""Datasets known by name: their domains in the papers' orders, and the settings that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedshift.common.errors import UserError, suggest


@dataclass(frozen=True)
class Entry:
    domains: tuple[str, ...] = ()
    # Keyed by "<family of scenarios>", "<family>/<preset>" or "<scenario>/<preset>". Each overrides those before it.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    second_order: tuple[str, ...] = ()  # of arXiv:2405.13900v1, Table 4
    aliases: Mapping[str, str] = field(default_factory=dict)  # what some copies call a domain -> our name
    is_of_a_paper: bool = True  # It then keeps that paper's protocol. Any other is treated as a user's own images.


_TINY = {
    "backbone": "resnet10",
    "backbone-width": 8,
    "image-size": 16,
    "augment": "none",
    "batch-size": 16,
    "precision": "fp32",  # So small a network is slower in bfloat16.
}
_DIGITS = {"augment": "crop", "mirror": False}
_DOMAINNET = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_DOMAINNET_SECOND = ("infograph", "sketch", "quickdraw", "real", "painting", "clipart")
_DOMAINNET_PAPER = {"incremental/paper": {"lr": 0.04, "image-size": 224}}
# arXiv:2405.13900v1, Table 6
_FEDDOMAINNET = {
    "classes": (
        "bee,bird,bracelet,bread,broccoli,butterfly,cup,eye,feather,fish,flower,goatee,golf_club,guitar,headphones,"
        "helicopter,hot_air_balloon,hourglass,ice_cream,map,mushroom,penguin,sailboat,sea_turtle,shoe,snorkel,snowman,"
        "spoon,stethoscope,strawberry,streetlight,submarine,sun,sword,teapot,tiger,toaster,tornado,tractor,train,tree,"
        "triangle,trombone,watermelon,whale,windmill,yoga,zigzag"
    )
}

_BEST_KNOWN: dict[str, dict[str, Any]] = {
    "incremental/cpu": {"fit": "pad", "class-weight": "balanced"},
    "cross-silo/cpu": {"site-heads": True},
    "adaptation/cpu": {
        "fit": "pad",
        "class-weight": "balanced",
        "closed-form-start": True,
        "even-target": True,
        "fall-back": True,
    },
}

OWN_DATA = "folder"
CATALOGUE = {
    OWN_DATA: Entry(settings=_BEST_KNOWN, is_of_a_paper=False),
    "demo": Entry(
        domains=("plain", "slanted", "tinted", "grainy"),
        settings={
            "incremental": _DIGITS,
            "incremental/cpu": {
                **_TINY,
                "token-width": 32,
                "clients": 4,
                "clients-per-round": 4,
                "new-clients": 1,
                "rounds": 5,
                "local-epochs": 2,
            },
            "adaptation": _DIGITS,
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
    "digits-five": Entry(
        domains=("mnist", "mnist_m", "usps", "svhn", "syn"),
        second_order=("svhn", "mnist", "syn", "usps", "mnist_m"),
        aliases={"synth": "syn", "synthdigits": "syn", "syndigits": "syn", "synnumber": "syn"},
        settings={
            "incremental": _DIGITS,
            "incremental/cpu": {
                "image-size": 16,
                "rounds": 5,
                "local-epochs": 3,
                "steps-per-epoch": 12,
                "batch-size": 16,
            },
            "cross-silo/cpu": {"rounds": 20, "local-epochs": 1, "steps-per-epoch": 100, "batch-size": 32},
            "adaptation": _DIGITS,
        },
    ),
    "office-caltech10": Entry(
        domains=("amazon", "caltech", "webcam", "dslr"),
        second_order=("caltech", "amazon", "dslr", "webcam"),
        aliases={"caltech10": "caltech"},
        settings={
            "incremental": {"clients": 10, "clients-per-round": 5, "new-clients": 1},
            "incremental/paper": {"lr": 0.06, "image-size": 32},
        },
    ),
    "pacs": Entry(
        domains=("photo", "cartoon", "sketch", "art_painting"),
        second_order=("cartoon", "photo", "sketch", "art_painting"),
        settings={"incremental/paper": {"image-size": 224}},
    ),
    "office-home": Entry(
        domains=("art", "clipart", "product", "real_world"),
        settings={"incremental/paper": {"image-size": 224}},
    ),
    "domainnet": Entry(domains=_DOMAINNET, second_order=_DOMAINNET_SECOND, settings=_DOMAINNET_PAPER),
    "feddomainnet": Entry(
        domains=_DOMAINNET,
        second_order=_DOMAINNET_SECOND,
        settings={"incremental": _FEDDOMAINNET, "adaptation": _FEDDOMAINNET, **_DOMAINNET_PAPER},
    ),
    "ham10000": Entry(
        domains=("rosendahl", "vidir_modern", "vidir_molemax", "vienna_dias"), settings=_BEST_KNOWN, is_of_a_paper=False
    ),
    "fed-isic2019": Entry(settings=_BEST_KNOWN, is_of_a_paper=False),
    "breast-ultrasound": Entry(domains=("breast_usg", "bus_uclm", "busi"), settings=_BEST_KNOWN, is_of_a_paper=False),
}


def entry(name: str) -> Entry:
    if name not in CATALOGUE:
        raise UserError(f"Unknown dataset '{name}'. {suggest(name, CATALOGUE)} For your own images, give --data alone.")
    return CATALOGUE[name]
