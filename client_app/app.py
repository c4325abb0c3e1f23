"""The ClientApp: it answers the server's three kinds of message."""

import json
import traceback
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedshift.client_app.site import Site
from fedshift.client_app.store import StateStore
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.errors import UserError
from fedshift.common.method import Method, Tensors, Turn, Update
from fedshift.common.training.devices import describe_device
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import REFUSAL, WEIGHTS, WITHHELD, all_finite, mismatch, pack, unpack_all
from fedshift.strategies import find_method

_CLIENT_RAISED = 2  # Flower's code for an exception in a ClientApp

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    return _answer(message, lambda site, order, received: _describe(site, context))


@app.train()
def train(message: Message, context: Context) -> Message:
    return _answer(message, _run_stage)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _answer(message, _score)


@lru_cache(maxsize=1)
def _site(launch: str, settings: str) -> Site:
    """`launch` differs each time that a server starts, so a long-lived process looks at its files afresh."""
    return Site(resolve(Request([json.loads(settings)]), find_method))


def _answer(message: Message, handle: Callable[[Site, dict[str, Any], dict[str, Tensors]], RecordDict]) -> Message:
    try:
        order: dict[str, Any] = dict(message.content.config_records["config"])
        site = _site(order["launch"], order["settings"])
        torch.set_num_threads(site.config.settings.threads)
        return Message(handle(site, order, _on(site.device, unpack_all(message.content))), reply_to=message)
    except UserError as error:
        return Message(Error(_CLIENT_RAISED, f"{REFUSAL}{error}"), reply_to=message)
    except Exception:
        return Message(Error(_CLIENT_RAISED, traceback.format_exc()), reply_to=message)


def _on(device: torch.device, records: dict[str, Tensors]) -> dict[str, Tensors]:
    return {name: {key: tensor.to(device) for key, tensor in record.items()} for name, record in records.items()}


def _describe(site: Site, context: Context) -> RecordDict:
    partition = context.node_config.get("partition-id", 0)
    return RecordDict({"config": ConfigRecord({"roster": site.roster.model_dump_json(), "partition": partition})})


def _run_stage(site: Site, order: dict[str, Any], received: dict[str, Tensors]) -> RecordDict:
    name, turn, settings = order["client"], Turn(order["task"], order["round"], order["stage"]), site.config.settings
    store, step = StateStore(Path(order["store"]), name), (order["server-round"], order["stage-number"])
    rows = site.population[name].train[turn.task]
    if order["audience"] == "arrivals":
        rows = {settings.domains[turn.task]: rows[settings.domains[turn.task]]}
    if (count := sum(map(len, rows.values()))) < settings.min_shard:
        return RecordDict({"metrics": MetricRecord({WITHHELD: count})})
    model = site.fresh_model()
    template = model.state_dict()
    if WEIGHTS in received:
        model.load_state_dict(received[WEIGHTS])
    with seeded(settings.seed, turn.task, turn.round, turn.stage, name):
        client = site.config.method.client(
            setup=site.setup,
            turn=turn,
            name=name,
            device=site.device,
            model=model,
            data=site.images(rows, labelled=name != settings.target),
            held=tuple(settings.domains.index(domain) for domain in rows),
            received=received,
            state=_on(site.device, store.load(step)),
        )
        update = getattr(client, turn.stage)()
    _refuse_undeclared(update, site.config.method, template)
    if all_finite(client.state):  # State from a diverged round would spoil every later one.
        store.save(step, client.state)

    metrics = MetricRecord({"examples": int(update.examples)})
    if client.losses:
        metrics["loss"] = torch.stack(client.losses).mean().item()
    records = {key: pack(tensors) for key, tensors in update.records.items()}
    config = ConfigRecord({"client": name, "device": describe_device(site.device)})
    return RecordDict({**records, "metrics": metrics, "config": config})


def _refuse_undeclared(update: object, method: type[Method], template: Tensors) -> None:
    if not isinstance(update, Update):
        raise UserError(f"A stage of {method.name} returned {type(update).__name__}. It must return self.update().")
    if undeclared := update.records.keys() - {WEIGHTS, *method.sends}:
        raise UserError(f"{method.name} tried to send '{min(undeclared)}', which it does not declare in `sends`.")
    weights = update.records.get(WEIGHTS, {})
    if problem := mismatch(weights, {key: template[key] for key in weights.keys() & template.keys()}):
        raise UserError(f"{method.name} tried to send undeclared values among its weights: {problem}.")


def _score(site: Site, order: dict[str, Any], received: dict[str, Tensors]) -> RecordDict:
    """No method's client half runs here, which is how a target's labels stay out of its reach."""
    model, counts = site.fresh_model(), MetricRecord()
    model.load_state_dict(received[WEIGHTS])
    for domain, rows in site.population[order["client"]].scored[order["task"]].items():
        with seeded(site.config.settings.seed, "score", order["client"]):
            predicted = site.images({domain: rows}, labelled=False).outputs(model).argmax(1).cpu().numpy()
        counts[f"correct/{domain}"] = int((predicted == site.corpus.domains[domain].labels[rows]).sum())
        counts[f"total/{domain}"] = len(rows)
    return RecordDict({"metrics": counts})
