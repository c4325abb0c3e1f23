"""FedRidge: every shard uploads its feature statistics once, and the server solves for the head of joint training.

It builds on RanPAC (McDonnell et al., NeurIPS 2023), Fed3R (Fanì et al., ICML 2024) and AFL (arXiv:2405.16240).
See docs/explanation/fedridge.md.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from fedshift.common.method import Head, IncrementalMethod, Setup, Stage, Statistics, Trunk
from fedshift.strategies.closed_form.halves import STATISTICS, SummingServer, UploadingClient
from fedshift.strategies.closed_form.network import (
    DEMO,
    PRETRAINED,
    PRIVATE,
    RANDOM,
    RidgeNet,
    RidgeOptions,
)
from fedshift.strategies.closed_form.solver import head_from


class RidgeServer(SummingServer):
    # Only the new shards are asked for, so one that a client retains is not counted again.
    declared_stages = (Stage("upload", "arrivals", send_weights=False, attempts=3, returns=STATISTICS),)

    @property
    def rounds(self) -> int:
        return 1


class FedRidge(IncrementalMethod):
    """A linear head from summed feature statistics: one upload per shard, and no forgetting."""

    name = "fedridge"
    options = RidgeOptions
    server = RidgeServer
    client = UploadingClient
    sends_weights = False
    presets = {
        "cpu": RANDOM,
        "paper": RANDOM | {"backbone-width": 512, "image-size": 128},
        **{f"{preset}/demo": DEMO for preset in ("cpu", "paper")},
        **{f"{preset}/digits-five": {"image-size": 48} for preset in ("cpu", "paper")},
        "cpu/folder": {"cv-folds": 3},
        "pretrained": PRETRAINED | {"expansion": 2048},
        "mixed": {"expansion": 0},
        "private": PRIVATE,
    }

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return RidgeNet(trunk, setup)

    def features_of(self, model: RidgeNet, x: Tensor) -> Tensor:
        return model.features(x)

    def head_from(self, folds: Sequence[Statistics], setup: Setup) -> tuple[Head, float]:
        return head_from(folds, setup)
