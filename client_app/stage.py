"""Running one stage of a method's client half."""

from dataclasses import replace

import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedshift.client_app.order import Order
from fedshift.client_app.privacy.disclosure import Disclosure
from fedshift.client_app.site import LOCAL, Site
from fedshift.common.activity import activity
from fedshift.common.errors import UserError
from fedshift.common.method import AdaptationServer, Method, Server, Tensors, Turn, Update
from fedshift.common.training.devices import describe_device
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import WEIGHTS, WITHHELD, all_finite, mismatch, pack
from fedshift.datasets.population import count


def run_stage(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    name = order.client
    turn = Turn(order.task, order.round, order.stage)
    settings = site.config.settings
    rows = site.training_rows(order)
    disclosure = Disclosure(site, order, received)
    disclosure.check_stage()
    if site.policy.strict and not _is_a_stage(turn.stage, site.config.method):
        raise UserError(f"{site.config.method.name} has no stage {turn.stage!a}")
    if count(rows) < settings.min_shard:
        return RecordDict({"metrics": MetricRecord({WITHHELD: count(rows)})})
    activity.begin("training")
    model = site.fresh_model(order.task)
    state = site.load_state(order)
    template = model.state_dict()
    own = state.pop(LOCAL, None) or {key: template[key].clone() for key in site.local}
    if WEIGHTS in received:
        received[WEIGHTS] |= own
        model.load_state_dict(received[WEIGHTS])
    else:
        model.load_state_dict(own, strict=False)
    with seeded(settings.seed, turn.task, turn.round, turn.stage, name):
        client = site.config.method.client(
            setup=site.setup,
            turn=turn,
            name=name,
            device=site.device,
            model=model,
            data=site.images(rows, labelled=name != settings.target),
            held=site.dealer.held(name, rows),
            received=received,
            state=state,
        )
        update = getattr(client, turn.stage)()
    _refuse_undeclared(update, site.config.method, template)
    state = client.state | ({LOCAL: site.local_part(client.model.state_dict())} if site.local else {})
    # State from a diverged round would spoil every later one.
    is_stored = all_finite(state) and site.state_store(order).save(order.step, state)

    records = dict(update.records)
    if WEIGHTS in records:
        records[WEIGHTS] = {key: tensor for key, tensor in records[WEIGHTS].items() if key not in site.local}
    loss = torch.stack(client.losses).mean().item() if client.losses else None
    records, metrics = disclosure.of_stage(replace(update, records=records), loss)
    config = ConfigRecord({"client": name, "device": describe_device(site.device), "stored": is_stored})
    return RecordDict(
        {**{key: pack(tensors) for key, tensors in records.items()}, "metrics": metrics, "config": config}
    )


def _is_a_stage(name: str, method: type[Method]) -> bool:
    """A method that declares no stages of its own may call any public method of its client half."""
    server = method.server
    declares_none = server.declared_stages in (Server.declared_stages, AdaptationServer.declared_stages)
    if declares_none and server.stages is not Server.stages:
        return not name.startswith("_")
    return any(stage.name == name for stage in server.declared_stages)


def _refuse_undeclared(update: object, method: type[Method], template: Tensors) -> None:
    if not isinstance(update, Update):
        raise UserError(f"A stage of {method.name} returned {type(update).__name__}. It must return self.update().")
    if undeclared := update.records.keys() - {WEIGHTS, *method.sends}:
        raise UserError(f"{method.name} tried to send '{min(undeclared)}', which it does not declare in `sends`.")
    weights = update.records.get(WEIGHTS, {})
    if problem := mismatch(weights, {key: template[key] for key in weights.keys() & template.keys()}):
        raise UserError(f"{method.name} tried to send undeclared values among its weights: {problem}.")
