"""A method: its name, its settings, its network and its two halves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from fedshift.common.config.options import MethodOptions
from fedshift.common.heads.gaussian import Head
from fedshift.common.method.client import AdaptationClient, Client
from fedshift.common.method.context import Setup
from fedshift.common.method.server import AdaptationServer, Server
from fedshift.common.method.traffic import Sent
from fedshift.common.models.trunk import Trunk
from fedshift.common.networks.cosine_net import CosineNet
from fedshift.common.networks.token_net import TokenNet
from fedshift.common.protocol.records import WEIGHTS
from fedshift.common.training.statistics import Statistics


class Method:
    """Subclass `IncrementalMethod` or `AdaptationMethod`. The docstring's first line describes the method."""

    name: ClassVar[str]
    scenario: ClassVar[str]  # its default one
    options: ClassVar[type[MethodOptions]] = MethodOptions
    server: ClassVar[type[Server]]
    client: ClassVar[type[Client]]
    # Every record besides "weights" that the client half may send. The site refuses any other.
    # Those of the server half's declared stages are added by themselves.
    sends: ClassVar[Mapping[str, Sent]] = {}
    # False if no stage sends weights, which `fedshift methods` then says. A variant must say so itself.
    sends_weights: ClassVar[bool] = True
    # Common or own settings, keyed by "<preset>", "<preset>/<dataset>", "pretrained" (with such a backbone), "private"
    # (with an epsilon) or "mixed" (with that readout, which having this key makes the default on a user's own images).
    # Each overrides those before it, and the user's choices override them all.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Whether its losses are known to work under autocast. If so, `precision` is "auto" by default.
    mixed_precision: ClassVar[bool] = False
    # The method that runs in its place when there is an epsilon. It must have the same name. No subclass inherits it.
    private: ClassVar["type[Method] | None"] = None

    def __init_subclass__(cls) -> None:
        cls.name = cls.__dict__.get("name", cls.__name__.lower())  # A variant never runs under its parent's name.
        cls.sends_weights = cls.__dict__.get("sends_weights", True)
        cls.private = cls.__dict__.get("private")
        for stage in getattr(getattr(cls, "server", None), "declared_stages", ()):
            cls.sends = {name: sent for name, sent in stage.returns.items() if name != WEIGHTS} | dict(cls.sends)

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        """The network on top of `trunk`. Calling it gives logits, and its state dict holds all that it needs."""
        raise NotImplementedError

    def local_weights(self, model: Any) -> Iterable[str]:
        """The names in the model's state dict that stay at each site. They never travel."""
        return ()

    def start_local_weights(self, model: Any) -> None:
        """Set them in place at a site that has none of its own yet. The rest of `model` has the global weights."""

    def features_of(self, model: Any, x: Tensor) -> Tensor:
        """The vectors by which images count as alike: by default the backbone's features, at unit length."""
        trunk = next((module for module in model.modules() if isinstance(module, Trunk)), model)
        return F.normalize(trunk(x), dim=1)

    def with_own_head(self, model: Any, own: Head) -> tuple[Head, float]:
        """Given a site's `own` head from the summary: the head that it uses, and its weight of the model's logits."""
        return own, 0.0

    def head_from(self, folds: Sequence[Statistics], setup: Setup) -> tuple[Head, float]:
        """Of a closed-form method: the head on `features_of` that these sums give, and its λ.

        With this, `fedshift compare` needs only one run.
        """
        raise NotImplementedError


class IncrementalMethod(Method):
    """A method for labelled domains, whether they arrive one after another or train together."""

    scenario = "incremental"
    server: ClassVar[type[Server]] = Server
    client: ClassVar[type[Client]] = Client
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"mixed": {"token-width": 256, "lr": 0.01}}

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return TokenNet(trunk, setup.settings.token_width, len(setup.classes))


class AdaptationMethod(Method):
    """A method by which labelled sources help an unlabelled target."""

    scenario = "adaptation"
    server: ClassVar[type[Server]] = AdaptationServer
    client: ClassVar[type[Client]] = AdaptationClient

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return CosineNet(trunk, len(setup.classes))
