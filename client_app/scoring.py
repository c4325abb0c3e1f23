"""Scoring a client's held-out images. No method's client half runs here, so a target's labels stay out of its reach."""

from flwr.app import MetricRecord, RecordDict

from fedshift.client_app.order import Order
from fedshift.client_app.site import Site
from fedshift.common.activity import activity
from fedshift.common.scores.tally import Tally
from fedshift.common.training.seeds import seeded
from fedshift.common.wire import WEIGHTS, Tensors


def tally(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    activity.begin("scoring")
    model, counted = site.own_model(order, received[WEIGHTS]), Tally()
    for domain, rows in site.population[order.client].scored[order.task].items():
        with seeded(site.config.settings.seed, "score", order.client):
            predicted = site.images({domain: rows}, labelled=False).outputs(model).argmax(1).cpu().numpy()
        name = site.dealer.scored_as(order.client, domain)
        counted.correct[name] += int((predicted == site.corpus.domains[domain].labels[rows]).sum())
        counted.total[name] += len(rows)
    return RecordDict({"metrics": MetricRecord(counted.as_metrics())})
