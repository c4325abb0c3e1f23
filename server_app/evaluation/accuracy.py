"""The accuracy after a round, from each client's counts of right answers."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ConfigRecord, Message

from fedshift.common.errors import RunError
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.tally import Tally
from fedshift.common.method import Server
from fedshift.common.method.server import weights_to_send
from fedshift.common.privacy.rules import SCORES, masks_scores
from fedshift.common.protocol.wire import pack
from fedshift.common.results.results_file import Accuracy
from fedshift.server_app.checkpoint import Progress
from fedshift.server_app.messaging.collect import collect
from fedshift.server_app.messaging.exchange import TOO_FEW, Exchange, is_withheld, no_fault
from fedshift.server_app.messaging.requests import ClientRequest, Requester
from fedshift.server_app.schedule import Schedule


def score(
    requester: Requester,
    schedule: Schedule,
    server: Server,
    own_heads: bool = False,
    calibration: Calibration | None = None,
) -> Accuracy | None:
    """None if no client has labelled images to score."""
    if not (images := schedule.scorers(requester.turn.task)):
        return None
    number = requester.number
    order: dict[str, Any] = {"own-heads": own_heads}
    order |= {"calibration": calibration.model_dump_json()} if calibration else {}
    request = _request(requester, schedule, server, images, order)
    if masks_scores(schedule.settings, min(images)):
        return _masked_score(requester, schedule, replace(request, fault=no_fault))
    exchange = _ask(requester, request)
    if not exchange.replies:
        requester.federation.observer.warn(f"There is no accuracy after round {number}. {exchange.explain()}")
        return None
    tally = Tally.from_metrics(server.aggregate_evaluate(number, list(exchange.replies.values())) or {})
    domains = [name for name in scorable(schedule, requester.progress) if name in tally.total]
    if not domains:
        raise RunError(f"After round {number}, no site that holds test images replied.\n{exchange.explain()}")
    if exchange.dropped:
        requester.federation.observer.warn(f"The accuracy after round {number} leaves out {exchange.explain()}")
    ends_the_first_task = requester.turn.task == 0 and requester.turn.round == server.rounds
    needs_a_baseline = schedule.settings.score_ahead and ends_the_first_task
    accuracy = Accuracy(
        pooled_accuracy=100 * sum(tally.correct[n] for n in domains) / sum(tally.total[n] for n in domains),
        per_domain={name: 100 * tally.correct[name] / tally.total[name] for name in domains},
        images={name: tally.total[name] for name in domains},
        unscored_sites=exchange.dropped | dict.fromkeys(exchange.withheld, TOO_FEW),
        ahead=_score_ahead(requester, schedule, server, untrained=False),
        untrained=_score_ahead(requester, schedule, server, untrained=True) if needs_a_baseline else {},
        **_old_and_new(tally, domains),
    )
    tallies = {client: Tally.from_metrics(_metrics(reply)) for client, reply in exchange.replies.items()}
    return schedule.detailed(accuracy, tallies)


def _score_ahead(requester: Requester, schedule: Schedule, server: Server, untrained: bool) -> dict[str, float]:
    """The accuracy on each domain that the model has not learnt. It is asked for apart, and enters no other figure."""
    if not (images := schedule.scorers_ahead(requester.turn.task)):
        return {}
    exchange = _ask(requester, _request(requester, schedule, server, images, {"ahead": True, "untrained": untrained}))
    if exchange.dropped:
        requester.federation.observer.warn(f"The scores of domains yet to come leave out {exchange.explain()}")
    tally = Tally()
    for reply in exchange.replies.values():
        own = Tally.from_metrics(_metrics(reply))
        tally.correct += own.correct
        tally.total += own.total
    return {n: 100 * tally.correct[n] / tally.total[n] for n in schedule.roster.domains if n in tally.total}


def _request(
    requester: Requester, schedule: Schedule, server: Server, images: dict[str, int], order: dict[str, Any]
) -> ClientRequest:
    arrays = pack(weights_to_send(server))
    server.turn = replace(requester.turn, stage="")

    def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
        server.recipients = nodes
        return server.configure_evaluate(requester.number, arrays, config, requester.federation.grid)

    def fault(client: str, reply: Message) -> str | None:
        is_right = is_withheld(reply) or _is_a_tally_of(images[client], schedule.roster.domains, _metrics(reply))
        return None if is_right else f"its counts are not those of its {images[client]} images"

    def needed(so_far: Exchange) -> int:
        return requester.scorers_needed(len(images)) - len(so_far.withheld)

    return ClientRequest(images, {"stage": "", **order}, write, fault, needed)


def _ask(requester: Requester, request: ClientRequest) -> Exchange:
    exchange = requester.ask(request)
    requester.progress.count_scoring(exchange)
    if len(exchange.replies) < request.needed(exchange):
        raise RunError(f"Scoring after round {requester.number} is incomplete.\n{exchange.explain()}")
    return exchange


def _old_and_new(tally: Tally, domains: list[str]) -> dict[str, Any]:
    if not tally.new_total:
        return {}
    correct, total, new_correct, new_total = (sum(counts[name] for name in domains) for counts in vars(tally).values())
    sides = {"new": (new_correct, new_total), "old": (correct - new_correct, total - new_total)}
    return {f"{side}_classes_accuracy": 100 * right / images for side, (right, images) in sides.items() if images}


def _masked_score(requester: Requester, schedule: Schedule, request: ClientRequest) -> Accuracy | None:
    """A domain may be one site's, so only the pooled accuracy is summed."""
    if not can_mask_scores(requester, schedule, request.images):
        return None
    exchange, sums = collect(requester, request, {SCORES: {"correct": torch.tensor(0)}})
    requester.progress.count_scoring(exchange)
    if sums is None:
        raise RunError(f"Scoring after round {requester.number} is incomplete.\n{exchange.explain()}")
    correct = int(sums[SCORES]["correct"])
    total = sum(request.images[name] for name in exchange.replies)
    if not 0 <= correct <= total:
        raise RunError(f"The masked scores after round {requester.number} are not those of {total} images.")
    if exchange.dropped:
        requester.federation.observer.warn(
            f"The accuracy after round {requester.number} leaves out {exchange.explain()}"
        )
    return Accuracy(pooled_accuracy=100 * correct / total, per_domain={}, unscored_sites=exchange.dropped)


def can_mask_scores(requester: Requester, schedule: Schedule, images: dict[str, int]) -> bool:
    if len(images) < schedule.settings.min_group:
        why = "too few clients have images for it"
    elif len(scorable(schedule, requester.progress)) < len(schedule.roster.domains):
        why = "an earlier domain's test images have changed"
    else:
        return True
    requester.federation.observer.warn(f"A masked sum of scores is left out, as {why}. See the setting clear=scores.")
    return False


def scorable(schedule: Schedule, progress: Progress) -> list[str]:
    """If a domain has changed since an earlier run cut its test images, a new cut would hold training images."""
    roster, earlier = schedule.roster, schedule.settings.earlier_domains
    changed = [name for name in earlier if roster.cut.get(name) not in (None, progress.cut.get(name))]
    return [name for name in roster.domains if name not in changed]


def _metrics(reply: Message) -> dict[str, Any]:
    return dict(reply.content.metric_records.get("metrics") or {})


def _is_a_tally_of(images: int, domains: Collection[str], metrics: dict[str, Any]) -> bool:
    tally = Tally.from_metrics(metrics)
    if tally.as_metrics() != metrics or tally.total.keys() - set(domains):
        return False
    return tally.is_possible() and tally.total.total() == images
