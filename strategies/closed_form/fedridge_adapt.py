"""FedRidge for adaptation: the sources upload their statistics once, and the target refits on its own pseudo-labels.

See docs/explanation/fedridge.md.
"""

from torch import Tensor, nn

from fedshift.common.method import (
    CLASS_SUMS,
    AdaptationMethod,
    Replies,
    Sent,
    Setup,
    Stage,
    Start,
    Statistics,
    Tensors,
    Trunk,
    Update,
    UserError,
    folds_in,
    select,
    total,
)
from fedshift.strategies.closed_form.halves import STATISTICS, SummingServer, UploadingClient
from fedshift.strategies.closed_form.network import (
    DEMO,
    PRETRAINED,
    PRIVATE,
    RANDOM,
    RidgeNet,
)
from fedshift.strategies.closed_form.self_training import Options, fit_like, self_train
from fedshift.strategies.closed_form.solver import as_head, as_weights, is_gaussian

_HEAD = Sent("the refitted head", like=lambda server, client: select(server.weights, "head.", "ridge"))


class AdaptingClient(UploadingClient):
    def adapt(self) -> Update:
        self._prepare(Statistics.weighted(self.received["statistics"]))
        return Update(self.name, len(self.data), {"weights": self._adapted()})

    def adapt_alone(self) -> None:
        """It starts from the sources' own head, even if the model has been adapted before."""
        if not isinstance(self.model, RidgeNet):
            raise UserError("fedridge-adapt adapts only a closed-form model. Use --method shot.")
        if "summary" not in self.received:
            raise UserError(
                "This model comes without summary.safetensors. Ask for `fedshift export --folder --with-summary`."
            )
        self._prepare(Statistics.weighted(self.received["summary"]))
        self.state[CLASS_SUMS] = Start(self._fit(self._sources), self._sources).as_record()
        self.model.load_state_dict(self._adapted(), strict=False)

    def _prepare(self, sources: Statistics) -> None:
        self._sources = sources
        self._ridge = float(self.model.ridge)
        self._fit = fit_like(as_head(self.model.state_dict()), sources, self._ridge, is_gaussian(self.setup))

    def _adapted(self) -> Tensors:
        features = self.data.outputs(self.model, self.model.features)
        return as_weights(self_train(self._sources, self._fit, self._ridge, features, self.options), self._ridge)


class AdaptingServer(SummingServer):
    """The first round ends with the sources' own head, so its score is the start that adaptation has to beat."""

    declared_stages = (
        Stage("upload", "sources", send_weights=False, attempts=3, returns=STATISTICS),
        Stage("adapt", "target", returns={"weights": _HEAD}),
    )

    @property
    def rounds(self) -> int:
        return 2

    def stages(self) -> list[Stage]:
        return [self.declared_stages[self.turn.round - 1]]

    def broadcast(self) -> dict[str, Tensors]:
        return {"statistics": self._sources().as_record()} if self.turn.round == 2 else {}

    def finish_stage(self, replies: Replies) -> Tensors:
        if self.turn.round == 2:
            return self.weights | replies.updates[0].weights
        weights = super().finish_stage(replies)
        self.state[CLASS_SUMS] = Start(as_head(weights), self._sources()).as_record()
        return weights

    def _sources(self) -> Statistics:
        return total(folds_in(self.state["statistics"]))


class FedRidgeAdapt(AdaptationMethod):
    """A head from the sources' summed statistics, then self-training at the target."""

    name = "fedridge-adapt"
    options = Options
    server = AdaptingServer
    client = AdaptingClient
    presets = {
        **{preset: RANDOM | {"backbone": "facebook/dinov2-small", "eval-every": 1} for preset in ("cpu", "paper")},
        **{f"{preset}/demo": DEMO for preset in ("cpu", "paper")},
        "cpu/folder": {"cv-folds": 3, "closed-form-start": False, "even-target": False},
        "pretrained": PRETRAINED,
        "wide": {"added-blocks": 0},
        "private": PRIVATE,
    }

    def build_model(self, trunk: Trunk, setup: Setup) -> nn.Module:
        return RidgeNet(trunk, setup)

    def features_of(self, model: RidgeNet, x: Tensor) -> Tensor:
        return model.features(x)
