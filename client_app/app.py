"""The ClientApp: it answers the server's messages."""

import json
import traceback
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedshift.client_app.node import Node
from fedshift.client_app.real_site import RealSite, discreet, log_reply
from fedshift.client_app.site import SimulatedSite, Site
from fedshift.client_app.store import StateStore
from fedshift.common.activity import activity
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import Config, resolve
from fedshift.common.config.validation import validate
from fedshift.common.errors import DiskFullError, UserError
from fedshift.common.method import Method, Tensors, Turn, Update
from fedshift.common.sites import Charter, Software
from fedshift.common.training.devices import describe_device
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import REFUSAL, WEIGHTS, WITHHELD, all_finite, mismatch, pack, unpack_all
from fedshift.strategies import find_method

_CLIENT_RAISED = 2  # Flower's code for an exception in a ClientApp

app = ClientApp()


Handler = Callable[[Site, dict[str, Any], dict[str, Tensors]], RecordDict]


@app.query()
def query(message: Message, context: Context) -> Message:
    return _answer(message, context, lambda site, order, received: _describe(site, order, context))


@app.query("deliver")
def deliver(message: Message, context: Context) -> Message:
    return _answer(message, context, _keep)


@app.train()
def train(message: Message, context: Context) -> Message:
    return _answer(message, context, _run_stage)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _answer(message, context, _score)


@lru_cache(maxsize=1)
def _prepared(launch: str) -> dict[Node | None, Site]:
    """`launch` differs each time that a server starts, so a long-lived process looks at its files afresh."""
    return {}


def _site(order: dict[str, Any], node: Node | None) -> Site:
    sites = _prepared(order["launch"])
    site = sites.pop(node, None)  # If it cannot be made ready, the next message starts anew.
    sites[node] = _real_site(site, order, node) if node else site or _simulated_site(order)
    return sites[node]


def _simulated_site(order: dict[str, Any]) -> Site:
    asked = json.loads(order["settings"])
    if asked["engine"] == "deployment":
        raise UserError("its node config names no site; start it with `fedshift deploy site`")
    return SimulatedSite(resolve(Request([asked]), find_method))


def _real_site(site: Site | None, order: dict[str, Any], node: Node) -> Site:
    if not isinstance(site, RealSite):
        config = _config_at(node, order)
        if config.settings.reading != node.reading.reading and "charter" not in order:
            raise UserError("A new run must read its files as its administrator was shown. Leave out `reading`.")
        site = RealSite(node, config)
    if "charter" in order and site.charter is None:
        site.join(_config_at(node, order), Charter.model_validate_json(order["charter"]))
    return site


def _config_at(node: Node, order: dict[str, Any]) -> Config:
    ours, theirs = Software.own(), Software.model_validate_json(order.get("software", "{}"))
    if conflict := ours.conflict_with_server(theirs):
        raise UserError(conflict)
    try:
        return resolve(Request([node.overrule(json.loads(order["settings"]))]), find_method)
    except UserError as error:
        if ours == theirs:
            raise
        raise UserError(f"{error} The site runs fedshift {ours.version}, and the server {theirs.version}.") from error


def _answer(message: Message, context: Context, handle: Handler) -> Message:
    order: dict[str, Any] = dict(message.content.config_records.get("config") or {})
    node = None
    try:
        node = validate(Node, dict(context.node_config)) if "site" in context.node_config else None
        site = _site(order, node)
        torch.set_num_threads(site.config.settings.threads)
        reply = Message(handle(site, order, _on(site.device, unpack_all(message.content))), reply_to=message)
    except (UserError, DiskFullError) as error:
        reply = Message(Error(_CLIENT_RAISED, f"{REFUSAL}{error}"), reply_to=message)
    except Exception as error:
        reply = Message(Error(_CLIENT_RAISED, discreet(error) if node else traceback.format_exc()), reply_to=message)
    if node is not None:
        log_reply(node, order, reply)
    return reply


def _on(device: torch.device, records: dict[str, Tensors]) -> dict[str, Tensors]:
    return {name: {key: tensor.to(device) for key, tensor in record.items()} for name, record in records.items()}


def _describe(site: Site, order: dict[str, Any], context: Context) -> RecordDict:
    described = site.describe() if order.get("describe", True) else {}
    return RecordDict({"config": ConfigRecord(described | {"partition": context.node_config.get("partition-id", 0)})})


def _keep(site: Site, order: dict[str, Any], received: dict[str, Tensors]) -> RecordDict:
    assert isinstance(site, RealSite)
    site.keep(received[WEIGHTS])
    return RecordDict()


def _run_stage(site: Site, order: dict[str, Any], received: dict[str, Tensors]) -> RecordDict:
    name, turn, settings = order["client"], Turn(order["task"], order["round"], order["stage"]), site.config.settings
    store, step = StateStore(site.store(order.get("store", "")), name), (order["server-round"], order["stage-number"])
    rows = site.population[name].train[turn.task]
    if order["audience"] == "arrivals":
        rows = {settings.domains[turn.task]: rows[settings.domains[turn.task]]}
    if (count := sum(map(len, rows.values()))) < settings.min_shard:
        return RecordDict({"metrics": MetricRecord({WITHHELD: count})})
    model = site.fresh_model()
    template = model.state_dict()
    if WEIGHTS in received:
        model.load_state_dict(received[WEIGHTS])
    activity.begin("training")
    state = store.load(step, at_least=json.loads(order.get("stored", "{}")).get(name))
    with seeded(settings.seed, turn.task, turn.round, turn.stage, name):
        client = site.config.method.client(
            setup=site.setup,
            turn=turn,
            name=name,
            device=site.device,
            model=model,
            data=site.images(rows, labelled=name != settings.target),
            held=tuple(sorted({settings.domains.index(site.name_in_run(domain)) for domain in rows})),
            received=received,
            state=_on(site.device, state),
        )
        update = getattr(client, turn.stage)()
    _refuse_undeclared(update, site.config.method, template)
    # State from a diverged round would spoil every later one.
    is_stored = all_finite(client.state) and store.save(step, client.state)

    metrics = MetricRecord({"examples": int(update.examples)})
    if client.losses:
        metrics["loss"] = torch.stack(client.losses).mean().item()
    records = {key: pack(tensors) for key, tensors in update.records.items()}
    config = ConfigRecord({"client": name, "device": describe_device(site.device), "stored": is_stored})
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
    model, counts = site.fresh_model(), Counter[str]()
    model.load_state_dict(received[WEIGHTS])
    activity.begin("scoring")
    for domain, rows in site.population[order["client"]].scored[order["task"]].items():
        with seeded(site.config.settings.seed, "score", order["client"]):
            predicted = site.images({domain: rows}, labelled=False).outputs(model).argmax(1).cpu().numpy()
        counts[f"correct/{site.name_in_run(domain)}"] += int(
            (predicted == site.corpus.domains[domain].labels[rows]).sum()
        )
        counts[f"total/{site.name_in_run(domain)}"] += len(rows)
    return RecordDict({"metrics": MetricRecord(dict(counts))})
