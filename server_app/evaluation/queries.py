"""Asking clients for one record outside the stages. A run goes on without whatever is missing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedshift.common.protocol.records import Tensors, all_finite
from fedshift.common.protocol.wire import addressed, pack, unpack_all
from fedshift.server_app.messaging.collect import Outcome, collect
from fedshift.server_app.messaging.exchange import is_withheld
from fedshift.server_app.messaging.requests import ClientRequest, Requester


@dataclass(frozen=True)
class Query:
    """`take` gets each client's record, and returns why it must not be used, if so."""

    handler: str
    record: str
    images: dict[str, int]
    take: Callable[[str, Tensors], str | None]

    def ask(
        self,
        requester: Requester,
        records: dict[str, Tensors],
        order: dict[str, str] | None = None,
        masked_like: Tensors | None = None,
    ) -> Outcome:
        arrays = {name: pack(record) for name, record in records.items()}

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            return addressed(nodes, f"{MessageType.EVALUATE}.{self.handler}", config, arrays)

        def fault(client: str, reply: Message) -> str | None:
            if is_withheld(reply):
                return None
            received = unpack_all(reply.content)
            reply.content = RecordDict()
            if not all_finite(received):
                return "it sent NaN or infinity"
            return None if masked_like else self.take(client, received.get(self.record, {}))

        request = ClientRequest(self.images, {"stage": self.record, **(order or {})}, write, fault, lambda so_far: 0)
        outcome = collect(requester, request, {self.record: masked_like} if masked_like else None)
        if outcome.exchange.dropped:
            requester.federation.observer.warn(f"The run's {self.record} leaves out {outcome.exchange.explain()}")
        return outcome
