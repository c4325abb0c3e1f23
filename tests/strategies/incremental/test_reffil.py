import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional as F

from fedshift.common.method import Turn, Update
from fedshift.common.networks.token_net import AttentionBlock
from fedshift.strategies.incremental.finch import finch
from fedshift.strategies.incremental.reffil import Options, PromptGenerator, class_means, dpcl_loss, temperature
from tests.support.helpers import Traffic, halves, same

with warnings.catch_warnings(action="ignore"):
    from finch import FINCH


@given(st.integers(2, 120), st.integers(2, 12), st.integers(0, 10**6))
def test_finch_agrees_with_finch_clust(count, width, seed):
    points = np.random.default_rng(seed).normal(size=(count, width + 1)).astype(np.float32)
    ours, theirs = finch(torch.from_numpy(points)), FINCH(points, ensure_early_exit=False, verbose=False)[0].T
    assert len(ours) == len(theirs)
    assert all(adjusted_rand_score(a, b) == 1 for a, b in zip(ours, theirs, strict=True))
    assert ours[0].max() + 1 <= count // 2


def test_finch_of_one_point():
    assert [partition.tolist() for partition in finch(torch.ones(1, 3))] == [[0]]


def test_temperature_decays_to_its_floor():
    assert [temperature(task, Options()) for task in (0, 1, 5, 20)] == pytest.approx([0.81, 0.765, 0.585, 0.3])


def test_dpcl_by_hand():
    bank, classes = torch.tensor([[2.0, 0], [0, 3], [-1, 0]]), torch.tensor([0, 0, 1])
    u, e = torch.tensor([[5.0, 0], [1, 1]], requires_grad=True), math.exp  # The first has cosines 1, 0 and -1.
    total = e(2) + 1 + e(-2)

    def loss(label, positives):  # The second image's class is not in the bank.
        return dpcl_loss(u, torch.tensor([label, 2]), bank, classes, positives, 0.5)

    assert loss(0, 1).item() == pytest.approx(-math.log(e(2) / total), rel=1e-5)
    assert loss(0, 2).item() == pytest.approx(-math.log((e(2) + 1) / total), rel=1e-4)
    assert loss(1, 2).item() == pytest.approx(-math.log(e(-2) / total), rel=1e-5)
    assert torch.autograd.grad(loss(1, 2), u)[0].isfinite().all()
    assert loss(2, 1) == 0
    assert dpcl_loss(u, torch.tensor([0, 0]), bank[:2], classes[:2], 2, 0.5).item() == pytest.approx(0, abs=1e-6)


def test_class_means_by_hand():
    lpg = class_means(torch.tensor([[1.0, 2], [3, 4], [5, 6]]), torch.tensor([0, 2, 0]), 3)
    assert lpg["means"].tolist() == [[3, 4], [0, 0], [3, 4]]
    assert lpg["present"].tolist() == [True, False, True]


def test_generator_follows_equation_1():
    generator, tokens = PromptGenerator(tokens=5, width=4, length=3, tasks=2), torch.randn(1, 5, 4)
    film = generator.film(generator.task_embeddings.rows[1])
    for channel in range(4):
        z = generator.mlp(F.layer_norm(tokens[0], [4])[:, channel])
        z = z + F.gelu(generator.ccda.weight @ z + generator.ccda.bias)
        torch.testing.assert_close(generator(tokens, 1)[0, :, channel], (1 + film[channel]) * z + film[4 + channel])


def test_attention_block_agrees_with_torch():
    block, oracle, tokens = AttentionBlock(8), torch.nn.MultiheadAttention(8, 4, batch_first=True), torch.randn(2, 5, 8)
    oracle.in_proj_weight.data = torch.cat([block.query.weight, block.key_value.weight])
    oracle.in_proj_bias.data = torch.cat([block.query.bias, block.key_value.bias])
    oracle.out_proj = block.output
    attended = F.layer_norm(oracle(tokens, tokens, tokens)[0], [8])
    expected = F.layer_norm(attended + block.mlp(attended), [8])
    torch.testing.assert_close(block(tokens), expected)
    torch.testing.assert_close(block(tokens, slice(1)), expected[:, :1])


@pytest.mark.parametrize(("held", "positives"), [((2,), 1), ((1, 2), 2), ((0, 1), 1)], ids=["new", "between", "old"])
def test_the_loss_is_the_sum_of_equation_11(held, positives):
    _, client = halves("reffil", turn=Turn(task=2), held=held)
    prompts, classes = torch.randn(5, 8), torch.tensor([0, 0, 1, 1, 2])
    client.received["bank"] = {"prompts": prompts, "classes": classes}
    client.fit = lambda loss: loss(next(client.data.in_order()))
    lpg = client.train().records["lpg"]

    model, batch = client.model, next(client.data.in_order())
    tokens = model.embed(batch.x)
    local = model.generator(tokens, held[-1])
    shared = torch.stack([prompts[:2].mean(0), prompts[2:4].mean(0), prompts[4]]).expand(12, 3, 8)
    expected = dpcl_loss(local.mean(1), batch.y, prompts, classes, positives, 0.72)
    for inserted in (local, shared):
        logits = model.classifier(model.block(torch.cat([tokens[:, :1], inserted, tokens[:, 1:]], 1))[:, 0])
        expected = expected - logits.log_softmax(1)[range(12), batch.y].mean()
    torch.testing.assert_close(client.loss(batch), expected)
    torch.testing.assert_close(lpg["means"][1], local[1::3].mean((0, 1)))


def test_the_server_clusters_each_class_and_keeps_missing_ones():
    server, _ = halves("reffil", {"token-width": 4})

    def upload(vector, present):
        means = torch.tensor(vector).expand(3, 4)
        return Update("c", 1, {"weights": server.weights, "lpg": {"means": means, "present": torch.tensor(present)}})

    vectors = [[4.0, 0, 0, 0], [0, 2.0, 0, 0], [4.0, 1, 0, 0], [0, 2.0, 1, 0]]
    server.aggregate([upload(vector, [True, False, False]) for vector in vectors])
    server.aggregate([upload([9.0, 9, 9, 9], [False, False, True])])
    assert server.state["bank"]["prompts"].tolist() == [[4, 0.5, 0, 0], [0, 2, 0.5, 0], [9, 9, 9, 9]]
    assert server.state["bank"]["classes"].tolist() == [0, 0, 2]


def test_each_part_changes_the_weights_and_without_them_it_is_finetune(run):
    def trunk(method, **parts):
        return {name: tensor for name, tensor in run(method, parts).weights.items() if name.startswith("trunk")}

    full = trunk("reffil")
    for part in ("cdap", "gpl", "dpcl"):
        assert not same(full, trunk("reffil", **{part: False}))
    assert same(trunk("finetune"), trunk("reffil", cdap=False, gpl=False, dpcl=False))


def test_the_tokeniser_is_frozen_and_a_task_inherits_its_embedding(run):
    finished = run("reffil", intercept=(traffic := Traffic()))
    assert torch.equal(traffic[0][1]["weights"]["tokeniser"], finished.weights["tokeniser"])
    start = traffic.of(task=1, round=1)[0][1]["weights"]
    assert torch.equal(
        start["generator.task_embeddings.rows"][1], finished.model("task-1")["generator.task_embeddings.rows"][0]
    )
    assert [int(finished.model(f"task-{n}")["generator.task_embeddings.newest"]) for n in (1, 2, 3)] == [0, 1, 2]
    assert "bank" not in traffic[0][1]
    assert "bank" in traffic[-1][1]
