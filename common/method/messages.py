"""The Flower messages that a server half writes and reads."""

from collections import Counter
from collections.abc import Iterable, Mapping
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp.strategy import Strategy

from fedshift.common.config.options import MethodOptions
from fedshift.common.errors import UserError
from fedshift.common.method.server import Server
from fedshift.common.method.traffic import Update
from fedshift.common.protocol.records import WEIGHTS, Tensors
from fedshift.common.protocol.wire import addressed, pack, unpack_all

Strategy.register(Server)


def to_train(
    nodes: Mapping[str, int], config: ConfigRecord, weights: ArrayRecord, more: dict[str, Tensors]
) -> list[Message]:
    if "config" in more:
        raise UserError("`broadcast` returns a record 'config', a name that fedshift uses itself. Rename it.")
    records = {name: pack(tensors) for name, tensors in more.items()}
    return addressed(nodes, MessageType.TRAIN, config, {WEIGHTS: weights, **records} if weights else records)


def to_evaluate(nodes: Mapping[str, int], config: ConfigRecord, weights: ArrayRecord) -> list[Message]:
    return addressed(nodes, MessageType.EVALUATE, config, {WEIGHTS: weights})


def read_update(content: RecordDict) -> Update:
    return Update(str(content["config"]["client"]), int(_number(content, "examples")), unpack_all(content))


def mean_loss(contents: Iterable[RecordDict]) -> MetricRecord | None:
    losses = [_number(content, "loss") for content in contents if "loss" in content["metrics"]]
    return MetricRecord({"loss": sum(losses) / len(losses)}) if losses else None


def summed_counts(contents: Iterable[RecordDict]) -> MetricRecord:
    counts: Counter[str] = Counter()
    for content in contents:
        counts.update({key: int(_number(content, key)) for key in content["metrics"]})
    return MetricRecord(dict(counts))


def log_options(options: MethodOptions) -> None:
    for key, value in options.model_dump(by_alias=True).items():
        log(INFO, "\t%s = %s", key, value)


def _number(content: RecordDict, key: str) -> float:
    value = content["metrics"][key]
    if not isinstance(value, int | float):
        raise ValueError(f"its metric '{key}' is not a number")
    return value
