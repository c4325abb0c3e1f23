"""FedAvg under differential privacy: one step in each round, on the noisy sum of every image's clipped gradient.

Abadi et al., "Deep Learning with Differential Privacy", CCS 2016, here with all the images in each step.
See docs/guides/privacy.md.
"""

from torch import nn

from fedshift.common.method import (
    Client,
    IncrementalMethod,
    LinearNet,
    PrivateDescent,
    Replies,
    Server,
    Setup,
    Stage,
    Tensors,
    Trunk,
    Update,
    clipped_gradients,
    gradient_sum,
)

# The noise, and the time to draw it, grow with the number of values that train. So by default only the head does.
_FROZEN = {"backbone": "random-conv", "backbone-width": 32, "image-size": 96, "trainable-blocks": 0, "augment": "none"}
_DESCENT = {"rounds": 20, "lr": 0.5, "backbone-lr-scale": 0.01, "clip-norm": 5.0, "weight-decay": 0.0}


class GradientServer(Server):
    declared_stages = (Stage("train", "sampled", every_round=True, returns={"gradients": gradient_sum()}),)

    @property
    def descent(self) -> PrivateDescent:
        return PrivateDescent(self.model, self.setup, self.state)

    def begin_task(self) -> None:
        self.descent.restart()

    def broadcast(self) -> dict[str, Tensors]:
        return self.descent.broadcast()

    def finish_stage(self, replies: Replies) -> Tensors:
        stepped = self.descent.step(self.weights, replies.totals["gradients"], replies.noise, self.turn.round)
        return self.weights | stepped


class GradientClient(Client):
    def train(self) -> Update:
        gradients = clipped_gradients(self.model, self.data, self.setup, self.received)
        return Update(self.name, len(self.data), {"gradients": gradients})


class PrivateFedAvg(IncrementalMethod):
    """Gradient descent on noisy sums of clipped gradients."""

    name = "fedavg"
    scenario = "cross-silo"
    server = GradientServer
    client = GradientClient
    sends_weights = False
    presets = {
        "cpu": _FROZEN,
        "paper": _FROZEN,
        **{f"{preset}/{data}": {"image-size": 48} for preset in ("cpu", "paper") for data in ("demo", "digits-five")},
        "pretrained": {"image-size": 224},
        "private": _DESCENT,
    }

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        trunk.prepare_for_a_start()  # With features of one length, one rate suits every backbone.
        if setup.settings.trainable_blocks == 0:
            trunk.norm.requires_grad_(False)
        model = LinearNet(trunk, len(setup.classes))
        nn.init.zeros_(model.head.weight)  # So few steps would not undo a random start.
        nn.init.zeros_(model.head.bias)
        return model
