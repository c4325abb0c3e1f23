"""FedProx, SCAFFOLD and Ditto against their papers' update rules."""

import copy

import torch
from torch.nn import functional as F

from fedshift.common.method import Replies, Turn
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.strategies.cross_silo.scaffold import zeros_for
from tests.support.helpers import halves, jittered, same, tensor_images

PLAIN_SGD = {"momentum": 0, "weight-decay": 0, "clip-norm": 0, "lr": 0.05, "batch-size": 12, "local-epochs": 3}


def precise_client(method, options=None):
    """In float32, the order of a batch's images can tip a ReLU."""
    _, client = halves(method, PLAIN_SGD | (options or {}))
    (batch,) = client.data.in_order()
    client.data = tensor_images(batch.x.double(), batch.y)
    client.model.double()
    return client


def descend(model, client, penalty):
    """Three steps on all the images, by autograd."""
    (batch,) = client.data.in_order()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (F.cross_entropy(model(batch.x), batch.y) + penalty(dict(model.named_parameters()))).backward()
        optimizer.step()
    return dict(model.named_parameters())


def near(anchor, strength):
    return lambda weights: strength / 2 * sum((p - anchor[name]).square().sum() for name, p in weights.items())


def assert_same(model, expected):
    torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_fedprox_descends_the_proximal_objective():
    client = precise_client("fedprox", {"mu": 5})
    client.received["weights"] = copy.deepcopy(client.model.state_dict())
    expected = descend(copy.deepcopy(client.model), client, near(client.received["weights"], 5))
    client.train()
    assert_same(client.model, expected)


def test_scaffold_follows_option_two():
    client = precise_client("scaffold")
    began = copy.deepcopy(client.model.state_dict())
    shared, own = (jittered(zeros_for(client.model)) for _ in range(2))
    client.received["variate"], client.state["variate"] = shared, dict(own)
    expected = descend(
        copy.deepcopy(client.model), client, lambda w: sum(((shared[n] - own[n]) * p).sum() for n, p in w.items())
    )
    drift = client.train().records["drift"]
    assert_same(client.model, expected)
    by_the_paper = {name: (began[name] - expected[name]) / (3 * 0.05) - shared[name] for name in own}
    torch.testing.assert_close(drift, by_the_paper)


def test_scaffolds_variate_is_the_mean_over_all_clients():
    server, _ = halves("scaffold", turn=Turn(clients=8))
    server.begin_task()
    drift = {name: tensor + 2 for name, tensor in zeros_for(server.model).items()}
    server.finish_stage(Replies({"weights": server.weights, "drift": drift}, []))
    assert server.broadcast()["variate"]["head.bias"].tolist() == [0.25] * 3


def test_ditto_trains_the_shared_model_freely_and_its_own_near_it():
    client = precise_client("ditto", {"closeness": 5})
    model = client.model
    model.personal.load_state_dict(jittered(model.shared.state_dict()))
    shared = descend(copy.deepcopy(model.shared), client, lambda weights: 0)
    personal = descend(copy.deepcopy(model.personal), client, near(copy.deepcopy(model.shared.state_dict()), 5))
    client.train()
    assert_same(model.shared, shared)
    assert_same(model.personal, personal)


def test_a_site_that_never_trained_starts_from_dittos_shared_model(run):
    finished = run("ditto", {"hold-out": "tinted"})
    for site, is_shared in (("tinted", True), ("plain", False)):
        own = load_tensors(finished.folder / f"site-weights/{site}.safetensors")[0]
        assert same({"shared.head.weight": own["personal.head.weight"]}, finished.weights) == is_shared
