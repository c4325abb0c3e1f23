"""FedTune: train a copy of the backbone on each domain, then solve heads on it and on the frozen features.

It joins RanPAC's tuning (McDonnell et al., NeurIPS 2023) with an expert for each domain, which a router picks, as in
S-Prompts (Wang et al., NeurIPS 2022). See docs/explanation/fedtune.md.
"""

from torch import Tensor, nn

from fedshift.common.method import Head, IncrementalMethod, Setup, Trunk
from fedshift.strategies.closed_form.solver import as_head
from fedshift.strategies.tuned.client import TuningClient
from fedshift.strategies.tuned.network import Options, TunedNet
from fedshift.strategies.tuned.private import PrivateTuningClient, PrivateTuningServer
from fedshift.strategies.tuned.server import TuningServer

_PAIRED = {"augment": "none", "min-shard": 5, "trainable-blocks": "all"}
_PRETRAINED = {"image-size": 224, "expansion": 2048, "optimizer": "adamw", "lr": 0.001, "backbone-lr-scale": 0.05}
_PRETRAINED |= {"lr-schedule": "cosine", "weight-decay": 0.01, "batch-size": 16, "local-epochs": 1}


class _Tuned(IncrementalMethod):
    """What the method shares with its private variant."""

    options = Options

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return TunedNet(trunk, setup)

    def features_of(self, model: TunedNet, x: Tensor) -> Tensor:
        return model.features(x)

    def with_own_head(self, model: TunedNet, own: Head) -> tuple[Head, float]:
        """The site's head takes the frozen head's place in the blend. Sites with heads have one expert."""
        shared = as_head({name: tensor.cpu() for name, tensor in model.head.state_dict(prefix="head.").items()})
        difference = Head(own.weight - shared.weight, own.bias - shared.bias)
        return difference.scaled(float(model.expert(0).blend[0])), 1.0


class PrivateFedTune(_Tuned):
    """FedTune on noisy sums. The noise grows with the number of values, so few of them train."""

    name = "fedtune"
    server = PrivateTuningServer
    client = PrivateTuningClient
    sends_weights = False
    presets = {
        **{preset: _PAIRED | {"copy-size": 112, "backbone-width": 4} for preset in ("cpu", "paper")},
        "pretrained": {"image-size": 224, "trainable-blocks": 1, "lora-rank": 2, "backbone-lr-scale": 1.0},
        "private": {"rounds": 10, "optimizer": "adamw", "lr": 0.003, "clip-norm": 1.0, "weight-decay": 0.0},
    }


class FedTune(_Tuned):
    """A trained backbone for each domain, under closed-form heads: it learns features, and does not forget."""

    name = "fedtune"
    server = TuningServer
    client = TuningClient
    sends_weights = False
    mixed_precision = True
    private = PrivateFedTune
    presets = {
        "cpu": _PAIRED | {"copy-size": 112},
        "paper": _PAIRED | {"copy-size": 224},
        "pretrained": _PRETRAINED,
        "mixed": {"expansion": 0, "turns": True, "steps-per-epoch": 50},
    }
