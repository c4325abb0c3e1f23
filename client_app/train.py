"""Running one stage of a method's client half."""

from dataclasses import replace

import torch
from flwr.app import ConfigRecord, RecordDict

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.client_app.privacy.patients import PatientsUsed, patients_of
from fedshift.client_app.runtime.base import LOCAL, ClientRuntime
from fedshift.common.errors import RefusalError, UserError
from fedshift.common.method import Method, Tensors, Turn, Update
from fedshift.common.method.server import makes_up_its_stages, takes_whole_replies
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import LEFT_OUT, WEIGHTS, all_finite, mismatch
from fedshift.common.protocol.wire import pack
from fedshift.common.text import counted
from fedshift.common.training.devices import describe_device
from fedshift.common.training.seeds import seeded
from fedshift.datasets.partition.clients import count


def run_stage(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    name = request.client
    turn = Turn(request.task, request.round, request.stage, request.clients)
    settings = site.config.settings
    outgoing = OutgoingFilter(site, request, received)
    outgoing.check_stage()
    held = site.training_rows(request)
    if site.policy.strict and not _is_a_stage(turn.stage, site.config.method):
        raise RefusalError(f"{site.config.method.name} has no stage {turn.stage!a}")
    site.check_unfinished()
    rows = held if name == settings.target else site.fit_to_train(held, outgoing.is_masked)
    if not rows or site.has_too_few(rows):
        return outgoing.withheld(held)
    used = PatientsUsed(patients_of(site.corpus, rows))
    activity.begin("training")
    model = site.fresh_model(request.task)
    state = site.load_state(request)
    template = model.state_dict()
    received = {name: site.fixed.restored(record) for name, record in received.items()}
    own = state.pop(LOCAL, None)
    if WEIGHTS in received:
        received[WEIGHTS] = site.load_weights(model, request, received[WEIGHTS], own)
    elif own:
        model.load_state_dict(own, strict=False)
    with seeded(settings.seed, turn.task, turn.round, turn.stage, name):
        client = site.config.method.client(
            setup=site.setup,
            turn=turn,
            name=name,
            device=site.device,
            model=model,
            data=site.images(rows, labelled=name != settings.target, note=used.note),
            held=site.partitioner.held(name, rows),
            received=received,
            state=state,
        )
        update = getattr(client, turn.stage)()
    _refuse_undeclared(update, site.config.method, template)
    # Noise hides a few patients, whereas withholding would tell how few they are.
    if used.fewest() < site.policy.min_shard and not outgoing.adds_noise:
        print(f"Nothing is sent for '{turn.stage}': the run's settings make it from {used.fewest()} patient(s).")
        return outgoing.withheld(held)
    state = client.state | ({LOCAL: site.local_part(client.model.state_dict())} if site.local else {})
    # State from a diverged round would spoil every later one.
    is_stored = all_finite(state) and site.state_store(request).save(request.step, state)

    records = dict(update.records)
    if not _returns_weights(turn.stage, site.config.method):  # `self.update()` always adds them.
        records.pop(WEIGHTS, None)
    if WEIGHTS in records:
        records[WEIGHTS] = _to_send(site, records[WEIGHTS], outgoing.is_masked and name != settings.target)
    loss = torch.stack(client.losses).mean().item() if client.losses else None
    records, metrics = outgoing.of_stage(replace(update, records=records), loss, client.logbook.means(), rows)
    if left_out := count(held) - count(rows):
        print(f"Warning: {counted(left_out, 'image')} left out, of classes with too few patients.")
        metrics[LEFT_OUT] = left_out
    config = ConfigRecord({"client": name, "device": describe_device(site.device), "stored": is_stored})
    return RecordDict(
        {**{key: pack(tensors) for key, tensors in records.items()}, "metrics": metrics, "config": config}
    )


def _to_send(site: ClientRuntime, weights: Tensors, is_masked: bool) -> Tensors:
    sent = {name: tensor for name, tensor in site.fixed.left_out_of(weights).items() if name not in site.local}
    if is_masked and (changed := sent.keys() & site.fixed.values.keys()):
        raise UserError(
            f"'{min(changed)}' takes no gradient in the untrained network, so a masked sum leaves it out, but it has "
            "changed. Make it a buffer, or freeze it only in the client half."
        )
    return sent


def _is_a_stage(name: str, method: type[Method]) -> bool:
    """A method that declares no stages of its own may call any public method of its client half."""
    server = method.server
    if makes_up_its_stages(server):
        return not name.startswith("_")
    return any(stage.name == name for stage in server.declared_stages)


def _returns_weights(name: str, method: type[Method]) -> bool:
    """Only a declared stage can say that it does not."""
    server = method.server
    declared = [stage for stage in server.declared_stages if stage.name == name]
    return takes_whole_replies(server) or all(WEIGHTS in stage.returns for stage in declared)


def _refuse_undeclared(update: object, method: type[Method], template: Tensors) -> None:
    if not isinstance(update, Update):
        raise UserError(f"A stage of {method.name} returned {type(update).__name__}. It must return an Update.")
    if undeclared := update.records.keys() - {WEIGHTS, *method.sends}:
        raise RefusalError(
            f"{method.name} tried to send '{min(undeclared)}', which it does not declare in its stage's `returns`."
        )
    weights = update.records.get(WEIGHTS, {})
    if problem := mismatch(weights, {key: template[key] for key in weights.keys() & template.keys()}):
        raise UserError(f"{method.name} tried to send undeclared values among its weights: {problem}.")
