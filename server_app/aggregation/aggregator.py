"""What the server does with the replies to one stage: it checks each, and accumulates the good ones as they arrive."""

import math
from dataclasses import replace

from flwr.app import Message, MetricRecord

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.method import MEAN_WEIGHTS, Replies, Server, Stage, Update
from fedshift.common.method.messages import mean_loss, read_update
from fedshift.common.method.reduction import Reducer
from fedshift.common.method.server import declaration_of, returns_of
from fedshift.common.privacy.noise import deviation
from fedshift.common.privacy.rules import is_protected
from fedshift.common.protocol.records import LEFT_OUT, WEIGHTS, WITHHELD, Tensors, all_finite, mismatch
from fedshift.common.protocol.wire import pack, unpack
from fedshift.server_app.aggregation.contributions import Contribution, ContributionStore
from fedshift.server_app.aggregation.name_order import InOrder
from fedshift.server_app.messaging.collect import collect
from fedshift.server_app.messaging.exchange import Exchange
from fedshift.server_app.messaging.federation import Federation
from fedshift.server_app.messaging.requests import ClientRequest, Requester


class Aggregator:
    """`images` is how many each client holds for the stage."""

    def __init__(
        self,
        server: Server,
        stage: Stage,
        images: dict[str, int],
        federation: Federation,
        store: ContributionStore | None,
    ) -> None:
        self._server = server
        self._stage = stage
        self._images = images
        self._federation = federation
        self._returns = returns_of(type(server), stage.name)
        if stage.returns not in (MEAN_WEIGHTS, self._returns):
            raise UserError(f"The stage '{stage.name}' says what it returns, so it must be in `declared_stages`.")
        self._settings = federation.job.config.settings
        self._is_noisy = bool(self._settings.epsilon) and is_protected(stage)
        self._store = store
        self.contributions: list[Contribution] = []
        self._reducer = Reducer(self._returns)
        self._order = InOrder(images, self._reducer.add, federation.in_flight)

    def ask(self, requester: Requester, request: ClientRequest) -> Exchange:
        return collect(requester, request, masked=None).exchange

    def take(self, client: str, reply: Message) -> str | None:
        """Return why the reply must not be used, if so."""
        metrics = reply.content["metrics"]
        if WITHHELD in metrics:
            if not isinstance(metrics[WITHHELD], int) or metrics[WITHHELD] != self._images[client]:
                return "it withheld a wrong number of images"
            self._keep(client, None)
            return None
        if metrics.get(LEFT_OUT, 0) not in range(self._images[client]):
            return "it left out a wrong number of images"
        if not isinstance(metrics.get("loss", 0), int | float):
            return "its loss is not a number"
        update = read_update(reply.content)
        expected = self._expected(client)
        if WEIGHTS in update.records and (like := expected.get(WEIGHTS)):
            update.records[WEIGHTS] = self._server.fixed_weights.put_back(update.weights, like)
        if problem := self._fault(client, update, expected):
            return problem
        self._accept(client, reply, update, expected)
        return None

    def finish(self, number: int, replies: list[Message], settings: Settings) -> MetricRecord | None:
        """Give the server its new weights, and return the stage's metrics. `settings` are completed by the roster."""
        reduced, metrics = self._reduced(replies)
        reduced = replace(reduced, noise=self._noise(settings, len(replies)))
        if self._store:
            self.contributions = self._store.finish(reduced, self._sharers)
        if (weights := self._server.finish_stage(reduced)) is not None:
            self._server.weights = unpack(pack(weights))  # Copies: the method may keep the originals in its state.
        return metrics

    def _accept(self, client: str, reply: Message, update: Update, expected: dict[str, Tensors | None]) -> None:
        """The reply keeps only its numbers."""
        for name in list(update.records):
            del reply.content[name]
            if name in self._returns and name not in expected:  # Its shapes have not been checked.
                del update.records[name]
        self._keep(client, update)

    @property
    def _sharers(self) -> int:
        """How many clients together add the whole noise."""
        return 1

    def _noise(self, settings: Settings, clients: int) -> float:
        if not self._is_noisy:
            return 0.0
        declared = declaration_of(type(self._server), self._stage.name)
        return deviation(settings, declared, self._sharers) * math.sqrt(clients)

    def _expected(self, client: str) -> dict[str, Tensors | None]:
        return self._server.expected(client)

    def _keep(self, client: str, update: Update | None) -> None:
        if self._store and update:
            self._store.keep_own(update)
        self._order.put(client, update)

    def _reduced(self, replies: list[Message]) -> tuple[Replies, MetricRecord | None]:
        self._order.finish()
        return self._reducer.replies(), mean_loss(reply.content for reply in replies)

    def _fault(self, client: str, update: Update, expected: dict[str, Tensors | None]) -> str | None:
        if update.client != client:
            return f"it answered as {update.client!r}"
        if update.examples < 1:
            return "it trained on no images"
        if update.examples > 2**53:
            return "it claims an impossible number of images"
        for name, template in expected.items():
            if name not in update.records:
                return f"its reply lacks '{name}'"
            if template is not None and (problem := mismatch(update.records[name], template)):
                return f"in its '{name}', {problem}"
        if not all_finite(update.records):
            return "its reply holds NaN or infinity; if training diverged, lower lr or set clip-norm"
        return self._implausible(update)

    def _implausible(self, update: Update) -> str | None:
        """Noisy values may be anything. Audits are slow, so only real sites' replies get them."""
        if self._is_noisy:
            return None
        if problem := self._server.implausible(update):
            return problem
        if not self._federation.has_real_sites:
            return None
        for name, sent in self._returns.items():
            if sent.audit and name in update.records and (problem := sent.audit(update.records[name], update.examples)):
                return problem
        return None


class WholeReplyAggregator(Aggregator):
    """For a server half that overrides `aggregate` or `aggregate_train`. It gets every checked reply at once."""

    def finish(self, number: int, replies: list[Message], settings: Settings) -> MetricRecord | None:
        arrays, metrics = self._server.aggregate_train(number, replies)
        if arrays is not None:
            self._server.weights = unpack(arrays)
        return metrics

    def _accept(self, client: str, reply: Message, update: Update, expected: dict[str, Tensors | None]) -> None:
        """It stays whole."""
        if WEIGHTS in update.records and self._server.fixed_weights.values:
            reply.content[WEIGHTS] = pack(update.weights)
