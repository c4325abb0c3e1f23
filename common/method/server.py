"""The server half of a method.

A finished model is opened through its method, and must not wait for Flower. So the hooks import that when they run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic

from torch import Tensor

from fedshift.common.method.context import Model, Options, Setup, Turn
from fedshift.common.method.fixed import FixedWeights
from fedshift.common.method.logbook import Logbook
from fedshift.common.method.reduction import Reducer
from fedshift.common.method.traffic import OWN_WEIGHTS, Replies, Sent, Stage, Update
from fedshift.common.method.weights import average
from fedshift.common.networks.axes import declared_axes, extended
from fedshift.common.protocol.records import WEIGHTS, Tensors

if TYPE_CHECKING:
    from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
    from flwr.serverapp import Grid
    from flwr.serverapp.strategy import Strategy


class Server(Generic[Options, Model]):
    """A Flower strategy that averages the clients' weights, by their numbers of images.

    Most methods declare their stages, and override `broadcast` and `finish_stage`. Sums and means then accumulate as
    the replies arrive. A method that overrides `aggregate` or `aggregate_train` gets every reply whole instead.
    `weights` and `state` are checkpointed after every round; any other attribute lasts for one round only.
    """

    declared_stages: ClassVar[tuple[Stage, ...]] = (Stage("train", "sampled"),)
    closed_form: ClassVar[bool] = False  # whether it takes no gradient step, and gets each image's part only once
    shares_summary: ClassVar[bool] = False  # whether sites fit their own heads from its summary, as if it were so

    def __init__(self, setup: Setup[Options], model: Model) -> None:
        self.setup = setup
        self.settings = setup.settings
        self.options = setup.options
        self.model = model  # the untrained network, for its names and shapes
        self.weights: Tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        self.state: dict[str, Tensors] = {}
        self.turn = Turn()
        self.recipients: dict[str, int] = {}  # client name -> Flower node id
        self.fixed_weights = FixedWeights(model)
        self.logbook = Logbook()

    @property
    def rounds(self) -> int:
        """The number of rounds in each task."""
        return self.settings.rounds

    def log(self, **values: float | Tensor) -> None:
        """Each name's mean over this round goes into metrics.jsonl."""
        self.logbook.add(values)

    def inherit(self, weights: Tensors, state: dict[str, Tensors]) -> None:
        """Take over from the run in `init-from`. The weights gain untrained entries for new classes and tasks."""
        self.weights = self.grown(weights, self.weights)
        self.state = state

    def grown(self, record: Tensors, fresh: Tensors) -> Tensors:
        """A record with the names of weights, extended from `fresh` along the axes that the network declares."""
        before = len(self.settings.earlier_domains)
        now = len(self.settings.domains)
        by_class = declared_axes(self.model, "class_axes")
        by_task = declared_axes(self.model, "task_axes")
        record = dict(record)
        for name in record.keys() & fresh.keys():
            old = record[name]
            new = fresh[name]
            if name in by_task and old.shape[by_task[name]] == 1 < new.shape[by_task[name]]:
                old = old.repeat_interleave(before, by_task[name])  # The earlier domains were one task.
            # A method that declares no axis for a weight is taken to have a row per task if the sizes say so.
            seems_by_task = old.shape[:1] == (before,) and new.shape[:1] == (now,)
            axis = by_class.get(name, by_task.get(name, 0 if seems_by_task else None))
            record[name] = old if axis is None else extended(old, new, axis)
        return record

    def withdraw(self, contributions: Sequence[tuple[Replies, Sequence[str]]]) -> list[int]:
        """Take a site's totals out of `state`, set `weights` anew, and return the places of the classes that remain.

        Each contribution comes with the class list that it was made for. Only a method whose labelled clients send
        sums that depend on no weights can do this; fedshift keeps the contributions of one that overrides it.
        """
        raise NotImplementedError

    def begin_task(self) -> None:
        """Called before the first round of each task. It may change `weights` and `state`."""

    def stages(self) -> list[Stage]:
        """The exchanges of the round in `turn`: by default, all that are declared."""
        return list(self.declared_stages)

    def broadcast(self) -> dict[str, Tensors]:
        """What goes down besides the weights. Clients find it in `received`."""
        return {}

    def finish_stage(self, replies: Replies) -> Tensors | None:
        """The new global weights, or None to keep them. There is at least one reply."""
        return replies.totals.get(WEIGHTS)

    def summary_of_features(self) -> Tensors | None:
        """The sums of the training images' features, if the method keeps them. Otherwise the clients are asked."""
        return None

    def sums_by_fold(self) -> Tensors:
        """For a method that has `head_from`: those sums in `fedshift compare`, as `stacked` gives them."""
        raise NotImplementedError

    def expected(self, client: str) -> dict[str, Tensors | None]:
        """The records that a reply must hold, each with tensors of the right shapes, or None for any shapes."""
        templates: dict[str, Tensors | None] = {}
        for name, sent in returns_of(type(self), self.turn.stage).items():
            if sent.like is None:
                templates[name] = self.weights if name == WEIGHTS else None
            elif template := sent.like(self, client):
                templates[name] = template
        return templates

    def implausible(self, update: Update) -> str | None:
        """Why a reply of the `expected` shapes must be dropped all the same, if it must."""
        return None

    def aggregate(self, updates: list[Update]) -> Tensors | None:
        """Like `finish_stage`, from whole replies. `updates` are checked, in name order and never empty."""
        reducer = Reducer(returns_of(type(self), self.turn.stage))
        for update in updates:
            reducer.add(update)
        return self.finish_stage(reducer.replies())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        from fedshift.common.method import messages

        records = {name: self.fixed_weights.shortened(record) for name, record in self.broadcast().items()}
        return messages.to_train(self.recipients, config, arrays, records)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        from fedshift.common.method import messages

        contents = [reply.content for reply in replies]
        weights = self.aggregate([messages.read_update(content) for content in contents])
        return None if weights is None else messages.pack(weights), messages.mean_loss(contents)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        from fedshift.common.method import messages

        return messages.to_evaluate(self.recipients, config, arrays)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Add up the clients' counts."""
        from fedshift.common.method import messages

        return messages.summed_counts(reply.content for reply in replies)

    def summary(self) -> None:
        from fedshift.common.method import messages

        messages.log_options(self.options)


class AdaptationServer(Server[Options, Model]):
    """Sources train, the target adapts with their models, and then all the models are averaged equally."""

    declared_stages: ClassVar[tuple[Stage, ...]] = (
        Stage("train", "sources", returns=OWN_WEIGHTS),
        Stage("adapt", "target", returns=OWN_WEIGHTS),
    )
    source_updates: list[Update]

    def broadcast(self) -> dict[str, Tensors]:
        if self.turn.stage != "adapt":
            return {}
        return {f"source/{update.client}": update.weights for update in self.source_updates}

    def finish_stage(self, replies: Replies) -> Tensors | None:
        if self.turn.stage != "adapt":
            self.source_updates = replies.updates
            return None
        return self.merge(self.source_updates, replies.updates[0])

    def merge(self, sources: list[Update], target: Update) -> Tensors:
        """The global weights at the end of a round."""
        return average([update.weights for update in (*sources, target)])


def weights_to_send(server: Server) -> Tensors:
    return server.fixed_weights.left_out_of(server.weights)


def declaration_of(server: type[Server], stage: str) -> Stage:
    """A stage that is not declared counts as the first declared one."""
    named = [declared for declared in server.declared_stages if declared.name == stage]
    return (named or server.declared_stages)[0]


def returns_of(server: type[Server], stage: str) -> Mapping[str, Sent]:
    return declaration_of(server, stage).returns


def can_withdraw(server: type[Server]) -> bool:
    return server.withdraw is not Server.withdraw


def makes_up_its_stages(server: type[Server]) -> bool:
    """Whether it chooses its stages as it goes, without declaring any."""
    declares_none = server.declared_stages in (Server.declared_stages, AdaptationServer.declared_stages)
    return declares_none and server.stages is not Server.stages


def takes_whole_replies(server: type[Server]) -> bool:
    return server.aggregate is not Server.aggregate or server.aggregate_train is not Server.aggregate_train


def flower_server(make: Callable[[], Strategy]) -> type[Server]:
    """A server half that aggregates as the strategy does, as in `flower_server(lambda: FedAdam(eta=0.01))`.

    fedshift still chooses the clients. A strategy that sends them instructions is refused, as they would not follow.
    """
    from fedshift.common.method.stock import StockServer

    if not callable(make):
        raise TypeError("flower_server takes a function that makes the strategy, as in lambda: FedAdam(eta=0.01)")
    return type("FlowerServer", (StockServer,), {"make": staticmethod(make)})
