"""Running Flower's mods around our handlers. A mod is a function that sees each message and its reply."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.mod import LocalDpMod

from fedshift.common.errors import RefusalError, UserError
from fedshift.common.protocol.records import WEIGHTS, WITHHELD, Tensors
from fedshift.common.protocol.wire import pack, unpack

Answer = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, Answer], Message]

_NEEDS_A_NORM = (
    "it needs a clipping norm from Flower's client-side clipping strategies, and fedshift runs no strategy that "
    "instructs its clients. Clip on the server instead, with flower_server and DifferentialPrivacyServerSide{}Clipping"
)
_NEEDS_A_WORKFLOW = (
    "it needs Flower's legacy workflow on the server. fedshift masks sums itself: set secure-aggregation=true"
)
_REFUSED = {
    "fixedclipping_mod": _NEEDS_A_NORM.format("Fixed"),
    "adaptiveclipping_mod": _NEEDS_A_NORM.format("Adaptive"),
    "secagg_mod": _NEEDS_A_WORKFLOW,
    "secaggplus_mod": _NEEDS_A_WORKFLOW,
}
_LEGACY = "flwr.client.mod."
_EMPTY: tuple[object, ...] = ("", b"", [])


def check_mods(mods: Iterable[Mod]) -> None:
    for mod in mods:
        if isinstance(mod, type) or not callable(mod):
            raise UserError(f"A mod is a function or an instance that takes (message, context, call_next), not {mod}.")
        name = getattr(mod, "__name__", type(mod).__name__)
        if mod.__module__.startswith("flwr.") and name in _REFUSED:
            raise UserError(f"Flower's {name} cannot be used: {_REFUSED[name]}.")
        if mod.__module__.startswith(_LEGACY):
            raise UserError(f"This {name} is for Flower's legacy messages. Import it from flwr.clientapp.mod.")


def with_mods(answer: Answer, mods: Sequence[Mod]) -> Answer:
    """The first mod is outermost, as in Flower. All see an array for each tensor, under the tensor's name."""
    return partial(_answer_through, mods, answer) if mods else answer


def _answer_through(mods: Sequence[Mod], answer: Answer, message: Message, context: Context) -> Message:
    own_reply = RecordDict()

    def innermost(shown: Message, context: Context) -> Message:
        reply = answer(_with_content(shown, _as_sent(shown.content, message.content)), context)
        own_reply.update(reply.content.config_records)
        reply.content = _as_shown(reply.content)
        return reply

    chain: Answer = innermost
    for mod in reversed(mods):
        chain = partial(_through, mod, chain)
    reply = chain(_with_content(message, _as_shown(message.content)), context)
    if reply.has_content():
        reply.content = _as_sent(reply.content, own_reply)
    return reply


def _through(mod: Mod, call_next: Answer, message: Message, context: Context) -> Message:
    if isinstance(mod, LocalDpMod):
        return _with_local_noise(mod, call_next, message, context)
    return mod(message, context, call_next)


def _with_content(message: Message, content: RecordDict) -> Message:
    """A copy, since a mod may read the message again after the reply has come."""
    changed = copy(message)
    changed.content = content
    return changed


def _as_shown(content: RecordDict) -> RecordDict:
    """Empty texts and lists are left out, since Flower fails as it counts their bytes."""
    shown = RecordDict(dict(content))
    for name, arrays in content.array_records.items():
        shown[name] = _arrays(unpack(arrays))
    for name, config in content.config_records.items():
        shown[name] = ConfigRecord({key: value for key, value in config.items() if value not in _EMPTY})
    return shown


def _as_sent(shown: RecordDict, original: RecordDict) -> RecordDict:
    sent = RecordDict(dict(shown))
    for name, arrays in shown.array_records.items():
        sent[name] = pack(_tensors(arrays))
    for name, config in shown.config_records.items():
        before = original.config_records.get(name) or ConfigRecord()
        empty = {key: value for key, value in before.items() if value in _EMPTY}
        sent[name] = ConfigRecord(empty | dict(config))
    return sent


def _arrays(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in tensors.items()})


def _tensors(record: ArrayRecord) -> Tensors:
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


def _with_local_noise(mod: LocalDpMod, call_next: Answer, message: Message, context: Context) -> Message:
    """The mod fails on a message without weights and on integers, so it gets only a trained model's floats."""
    if message.metadata.message_type != MessageType.TRAIN:
        return call_next(message, context)
    if WEIGHTS not in message.content:
        raise RefusalError("LocalDpMod clips a change of the weights, and this method's stage is sent none.")
    reply = call_next(message, context)
    if reply.has_error() or WITHHELD in reply.content["metrics"]:
        return reply
    if others := reply.content.array_records.keys() - {WEIGHTS}:
        raise RefusalError(f"LocalDpMod adds noise to plain weights alone, and '{min(others)}' would leave without.")
    if WEIGHTS not in reply.content:
        return reply
    before, after = (_tensors(each.content.array_records[WEIGHTS]) for each in (message, reply))
    floats = [name for name, tensor in after.items() if tensor.is_floating_point()]

    def flat(tensors: Tensors) -> RecordDict:
        return RecordDict({WEIGHTS: _arrays({name: tensors[name].flatten() for name in floats})})

    trained = Message(flat(after), reply_to=message)
    noised = mod(_with_content(message, flat(before)), context, lambda message, context: trained)
    weights = {name: before[name] for name in after}  # Counts of steps would tell how many images there are.
    for name, tensor in _tensors(noised.content.array_records[WEIGHTS]).items():
        weights[name] = (tensor.abs() if name.endswith("running_var") else tensor).reshape(after[name].shape)
    reply.content[WEIGHTS] = _arrays(weights)
    reply.content["metrics"].pop("loss", None)
    return reply
