import copy
import math

import pytest
import torch
from torch.nn import functional as F

from fedshift.common.method import Turn, Update
from fedshift.common.networks.token_net import AttentionBlock
from fedshift.strategies.incremental.fedewc import fisher_diagonal
from fedshift.strategies.incremental.fedl2p import key_similarity
from fedshift.strategies.incremental.fedlwf import distillation_loss
from tests.support.helpers import Traffic, halves, same, tensor_images


def test_finetune_is_plain_sgd():
    _, client = halves("finetune", {"batch-size": 12, "local-epochs": 3, "clip-norm": 0, "lr": 0.01})
    client.data = tensor_images(torch.randn(12, 3, 16, 16).double(), client.data.labels)  # Order then hardly matters.
    central, batch = copy.deepcopy(client.model.double()), next(client.data.in_order())
    optimizer = torch.optim.SGD(central.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-5)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(central(batch.x), batch.y).backward()
        optimizer.step()
    torch.testing.assert_close(client.train().weights, central.state_dict())


@pytest.mark.parametrize(("method", "strength"), [("fedlwf", "distil-weight"), ("fedewc", "ewc-weight")])
def test_a_penalty_starts_with_the_second_task_and_vanishes_at_zero(run, method, strength):
    base, penalised = run("finetune", {"local-epochs": 2}), run(method, {"local-epochs": 2})
    assert same(base.model("task-1"), penalised.model("task-1"))
    assert not same(base.model("task-2"), penalised.model("task-2"))
    assert same(base.weights, run(method, {"local-epochs": 2, strength: 0}).weights)


def test_distillation_by_hand():
    teacher, student = torch.tensor([[2 * math.log(3), 0.0]]), torch.zeros(1, 2)  # softened: (3/4, 1/4) and (1/2, 1/2)
    assert distillation_loss(student, teacher, 2).item() == pytest.approx(
        4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    )
    agreeing = teacher.clone().requires_grad_()
    assert torch.autograd.grad(distillation_loss(agreeing, teacher, 2), agreeing)[0].abs().max() < 1e-6


def test_the_teacher_is_the_previous_tasks_final_model(run):
    finished = run("fedlwf", intercept=(traffic := Traffic()))
    for task in (1, 2):
        assert all(same(finished.model(f"task-{task}"), down["teacher"]) for _, down, _ in traffic.of(task=task))


def test_fisher_values_are_squared_per_image():
    model, x, y = torch.nn.Linear(2, 2, bias=False), torch.tensor([[2.0, 0], [2, 4]]), torch.tensor([0, 1])
    torch.nn.init.zeros_(model.weight)  # Each gradient is ±x/2, and in the first column they cancel.
    assert fisher_diagonal(model, tensor_images(x, y))["weight"].tolist() == [[1, 2], [1, 2]]


def test_federated_fisher_equals_pooled_fisher_and_is_a_mean_over_tasks():
    server, client = halves("fedewc", turn=Turn(stage="measure"))
    pooled, parts = fisher_diagonal(client.model, client.data), torch.arange(12).split([3, 9])
    server.aggregate(
        [Update("c", len(p), {"fisher": fisher_diagonal(client.model, client.data.subset(p))}) for p in parts]
    )
    torch.testing.assert_close(server.state["fisher"], pooled)
    server.turn = Turn(task=2, stage="measure")
    server.aggregate([Update("c", 1, {"fisher": {name: 4 * value for name, value in pooled.items()}})])
    torch.testing.assert_close(server.state["fisher"], {name: 2 * value for name, value in pooled.items()})


@pytest.mark.parametrize(("fisher", "stiffness"), [(0.01, 3.0), (5.0, 10.0)], ids=["lambda-F", "capped"])
def test_the_ewc_gradient(fisher, stiffness):
    _, client = halves("fedewc", {"lr": 0.1})
    parameters, batch = dict(client.model.named_parameters()), next(client.data.in_order())
    client.received = {
        "fisher": {name: torch.full_like(p, fisher) for name, p in parameters.items()},
        "anchor": {name: p.detach() - 0.5 for name, p in parameters.items()},
    }
    client.fit = lambda loss: None
    client.train()
    extra = client.loss(batch) - F.cross_entropy(client.model(batch.x), batch.y)
    gradient = torch.autograd.grad(extra, parameters["classifier.bias"])[0]
    torch.testing.assert_close(gradient, torch.full((3,), stiffness * 0.5))


def test_l2p_trains_only_the_nearest_prompts_and_keys():
    _, client = halves("fedl2p")
    model, batch = client.model.eval(), next(client.data.in_order(1))
    tokens = model.embed(batch.x)
    cosines = F.cosine_similarity(tokens[0, 1:].mean(0), model.keys, dim=1)
    nearest = cosines.argsort(descending=True)[:4]
    output = model.block(torch.cat([tokens[:, :1], model.prompts[nearest].view(1, 20, 8), tokens[:, 1:]], 1))
    loss = client.loss(batch)
    torch.testing.assert_close(
        loss, F.cross_entropy(model.classifier(output[:, 1:21].mean(1)), batch.y) - cosines[nearest].sum()
    )
    loss.backward()
    for parameter in (model.prompts, model.keys):
        assert set(parameter.grad.flatten(1).any(1).nonzero().flatten().tolist()) == set(nearest.tolist())


@pytest.mark.parametrize(
    ("method", "name", "shape"), [("fedl2p", "prompts", (4, 5, 8)), ("feddualprompt", "experts.rows", (1, 5, 16))]
)
def test_without_the_pool_one_prompt_is_trained_and_there_are_no_keys(run, method, name, shape):
    finished = run(method, {"pool": False, "weight-decay": 0})
    assert "keys" not in finished.weights
    assert finished.weights[name].shape == shape
    assert (finished.weights[name] != finished.model("task-2")[name]).flatten(1).any(1).all()


def test_a_prefix_adds_keys_and_values_but_no_outputs():
    block, tokens, extra = AttentionBlock(8), torch.randn(2, 5, 8), torch.randn(2, 3, 8)
    torch.testing.assert_close(
        block(tokens, prefix=block.key_value(extra)), block(torch.cat([tokens, extra], 1))[:, :5]
    )


def test_dualprompt_trains_its_tasks_expert_and_tests_with_the_nearest_seen_key():
    server, client = halves("feddualprompt", turn=Turn(task=1), held=(0, 1))
    server.begin_task()
    model, batch = client.model.eval(), next(client.data.in_order(1))
    model.load_state_dict(server.weights)
    assert torch.equal(model.experts.rows[0], model.experts.rows[1])
    loss, cosine = client.loss(batch), key_similarity(model.embed(batch.x), model.keys)[0, 1]
    torch.testing.assert_close(loss, F.cross_entropy(model.prompted(batch.x, 1)[0], batch.y) - cosine)
    loss.backward()
    assert model.general.grad.any()
    assert model.experts.rows.grad.flatten(1).any(1).tolist() == model.keys.grad.any(1).tolist() == [False, True, False]

    query = model.embed(batch.x)[0, 1:].mean(0).detach()
    model.experts.rows.data.normal_()
    model.keys.data = torch.stack(
        [query + 0.1 * query.norm() * torch.eye(8)[0], -query, query]
    )  # The nearest is unseen.
    assert [torch.equal(model(batch.x), model.prompted(batch.x, task)[0]) for task in range(3)] == [True, False, False]


@pytest.mark.parametrize("method", ["finetune", "reffil", "fedlwf", "fedewc", "fedl2p", "feddualprompt"])
@pytest.mark.parametrize("blocks", [0, 1])
def test_every_incremental_method_runs_on_a_pretrained_backbone(run, tiny_vit, method, blocks):
    finished = run(method, tiny_vit | {"trainable-blocks": blocks, "domains": "plain,slanted"})
    assert finished.results["dropped_replies"] == 0
    assert any(name.startswith("trunk.blocks.0") for name in finished.weights) == bool(blocks)
    assert not torch.equal(finished.weights["trunk.norm.bias"], finished.model("task-1")["trunk.norm.bias"])
