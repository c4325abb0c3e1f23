"""Collecting the clients' replies, plain or as a masked sum, of which common/privacy/protocol.py explains the steps."""

import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import ConfigRecord, Message, MessageType

from fedshift.common.errors import RunError
from fedshift.common.privacy import codec, primitives, protocol
from fedshift.common.privacy.protocol import Answer, Call, Keys
from fedshift.common.privacy.rules import threshold_for
from fedshift.common.protocol.records import Tensors, mismatch
from fedshift.common.protocol.wire import addressed, unpack, unpack_all
from fedshift.server_app.messaging.exchange import Exchange, Fault, is_withheld
from fedshift.server_app.messaging.requests import ClientRequest, Requester


class Outcome(NamedTuple):
    """After a masked sum, its exchange has the replies to the input step of those who are in the sum."""

    exchange: Exchange
    sums: dict[str, Tensors] | None  # None if nothing was masked, or too few clients stayed to the end


class _TooFewError(Exception):
    pass


def collect(
    requester: Requester, request: ClientRequest, masked: dict[str, Tensors] | None, threshold: int | None = None
) -> Outcome:
    """Send the request. The records that are like those in `masked` arrive only as their sums.

    A sum needs `threshold` clients to stay to its end. Each attempt at it has fresh keys.
    """
    if masked is None:
        return Outcome(requester.ask(request), None)
    federation = requester.federation
    threshold = threshold or threshold_for(len(request.images), federation.job.config.settings.min_group)
    attempts = max(request.attempts, federation.attempts)
    up = down = Counter[str]()
    for number in range(attempts):
        attempt = _Attempt(requester, request, masked, threshold, wants_all=number < request.attempts - 1)
        try:
            sums = attempt.run()
        except _TooFewError:
            sums = None
        up = up + attempt.result.up
        down = down + attempt.result.down
        if sums is not None or (attempt.result.refused and not attempt.wants_all) or number == attempts - 1:
            break
        requester.federation.observer.warn(
            f"Round {requester.number} starts its masked sum again: {attempt.result.explain()}"
        )
        requester.federation.allow_restart(list(attempt.result.dropped))
    return Outcome(replace(attempt.result, up=up, down=down), sums)


@dataclass
class _Attempt:
    requester: Requester
    request: ClientRequest
    like: dict[str, Tensors]
    threshold: int
    wants_all: bool  # A site that is left out cannot be added later, so the stage would rather start again.
    result: Exchange = field(default_factory=Exchange)
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    model: bytes = b""
    bound: bool = False  # An earlier attempt has unmasked this sum, so it must be over the same clients.

    def run(self) -> dict[str, Tensors]:
        keys = self._collect_keys()
        answers = self._step(keys, self._call("shares", keys=keys), self._has_shares_for(keys))
        sealed = {name: answer.sealed for name, answer in answers.items()}
        self._require(sealed, keys)
        total, inputs = self._collect_inputs(sealed)
        self._require(inputs, keys)

        survivors = sorted(inputs)
        signatures = {}
        if len(survivors) < len(keys):
            confirmed = self._step(survivors, self._call("confirm", survivors=survivors), lambda *_: True)
            signatures = {name: answer.signature for name, answer in confirmed.items()}
        revealed = self._step(
            signatures or survivors, self._call("unmask", signatures=signatures), self._reveals(sealed)
        )
        self._unmask(total, keys, list(sealed), survivors, revealed)
        if not codec.is_intact(total):
            raise RunError(
                f"The masked sum of round {self.requester.number} does not add up. One of {', '.join(survivors)} "
                "has sent something else than it should, and masking hides which."
            )
        self.result.replies = inputs
        self.result.dropped = {name: why for name, why in self.result.dropped.items() if name not in inputs}
        return codec.decode(total, self.like)

    def _collect_keys(self) -> dict[str, Keys]:
        answers = self._step(self.request.images, self._call("keys"), lambda name, a: a.keys is not None)
        keys = {name: answer.keys for name, answer in answers.items() if answer.keys}
        if bonds := Counter(tuple(each.bound_to) for each in keys.values() if each.bound_to):
            earlier = bonds.most_common(1)[0][0]  # A minority's sum was never finished.
            self.bound = True
            why = f"the sum was once unmasked over {', '.join(earlier)}, and no other group may repeat it"
            self.result.dropped |= {name: why for name in keys if name not in earlier}
            for name in set(earlier) - keys.keys():
                self.result.dropped[name] = f"{self.result.dropped.get(name, 'it is missing')}; {why}"
            keys = {name: each for name, each in keys.items() if name in earlier}
            self._require(keys, earlier)
        return keys

    def _require(self, stayed: Collection[str], began: Collection[str]) -> None:
        """While a sum can still be given up without a trace."""
        everyone = len(self.request.images) - len(self.result.withheld)
        needed = max(self.threshold, everyone if self.wants_all else self.request.needed(self.result))
        if len(stayed) < (len(began) if self.bound else needed):
            raise _TooFewError

    def _collect_inputs(self, sealed: dict[str, dict[str, bytes]]) -> tuple[np.ndarray, dict[str, Message]]:
        total = np.zeros(codec.length_of(self.like), dtype=np.uint64)
        template = {"vector": torch.from_numpy(total.view(np.int64))}

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            messages = list(self.request.write(nodes, config))
            self.model = primitives.digest_of(unpack_all(messages[0].content) if messages else {})
            for message in messages:
                name = str(message.content["config"]["client"])
                own = {sender: each[name] for sender, each in sealed.items() if sender != name}
                call = self._call("input", sealed=own)
                message.content.config_records["config"][protocol.KEY] = call.model_dump_json()
            return messages

        def take(client: str, reply: Message) -> str | None:
            if is_withheld(reply):
                return self.request.fault(client, reply)
            masked = unpack(reply.content.array_records[protocol.MASKED])
            del reply.content[protocol.MASKED]
            if mismatch(masked, template):
                return "its masked vector has another length than the server expects"
            if problem := self.request.fault(client, reply):
                return problem
            np.add(total, masked["vector"].numpy().view(np.uint64), out=total)
            return None

        return total, self._ask(sealed, write, take).replies

    def _unmask(
        self,
        total: np.ndarray,
        keys: dict[str, Keys],
        began: list[str],
        survivors: list[str],
        revealed: dict[str, Answer],
    ) -> None:
        places = {name: place for place, name in enumerate(sorted(keys))}
        helpers = list(revealed)[: self.threshold]
        subject = self.model + codec.layout_of(self.like)
        for name in began:
            seed = primitives.join_secret({places[helper]: revealed[helper].shares[name] for helper in helpers})
            if name in survivors:
                primitives.add_self_mask(total, seed, -1)
                continue
            for other in survivors:  # Add the halves that the dropped client would have added.
                primitives.add_pair_mask(total, seed, keys[other].mask, subject, 1 if name < other else -1)

    def _call(self, step: protocol.MaskingStep, **more: Any) -> Call:
        return Call(step=step, attempt=self.name, threshold=self.threshold, **more)

    @staticmethod
    def _has_shares_for(keys: dict[str, Keys]) -> Callable[[str, Answer], bool]:
        return lambda name, answer: answer.sealed.keys() == keys.keys() - {name}

    @staticmethod
    def _reveals(began: Collection[str]) -> Callable[[str, Answer], bool]:
        wanted = dict.fromkeys(began, primitives.SEED_BYTES)
        return lambda name, answer: {owner: len(share) for owner, share in answer.shares.items()} == wanted

    def _step(self, clients: Iterable[str], call: Call, is_whole: Callable[[str, Answer], bool]) -> dict[str, Answer]:
        answers = {}

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            order = {**config, protocol.KEY: call.model_dump_json()}
            return addressed(nodes, f"{MessageType.QUERY}.secure", order, {})

        def take(client: str, reply: Message) -> str | None:
            if is_withheld(reply):
                return self.request.fault(client, reply)
            answer = Answer.model_validate_json(str(reply.content["config"][protocol.KEY]))
            if not is_whole(client, answer):
                return "its step of the masked sum is incomplete"
            answers[client] = answer
            return None

        self._ask(clients, write, take)
        if len(answers) < self.threshold:
            raise _TooFewError
        return dict(sorted(answers.items()))

    def _ask(
        self, clients: Iterable[str], write: Callable[[dict[str, int], ConfigRecord], Iterable[Message]], take: Fault
    ) -> Exchange:
        """Once only, since a client takes no step twice."""
        images = {name: self.request.images[name] for name in clients}
        needed = self.request.needed(self.result)
        waited_for = max(self.threshold, needed) if needed else 0
        request = ClientRequest(images, self.request.order, write, take, lambda so_far: waited_for)
        exchange = self.requester.ask(request, once=True)
        earlier = self.result
        self.result = replace(earlier.then(exchange), replies={}, dropped=earlier.dropped | exchange.dropped)
        return exchange
