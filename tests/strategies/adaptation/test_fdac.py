import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from fedshift.common.errors import UserError
from fedshift.common.method import average, select
from fedshift.common.storage.tensor_files import load_groups
from fedshift.datasets.folders.class_folders import image_files
from fedshift.strategies.adaptation import fdac_losses as losses
from fedshift.strategies.adaptation.fdac import candidate_blocks
from fedshift.strategies.adaptation.vote import Mix, Vote, knowledge_vote, vote_loss
from tests.support.helpers import PUBLISHED, Traffic, halves, jittered, same


@pytest.fixture
def run(run):
    """The algorithms as they are published."""
    return lambda method, settings=None, **more: run(method, PUBLISHED | (settings or {}), **more)


def unit(*shape):
    return F.normalize(torch.randn(shape), dim=-1)


def loop_contrast(anchors, candidates, is_positive, tau, skip_self):
    per_anchor = []
    for i, anchor in enumerate(anchors):
        others = [j for j in range(len(candidates)) if not (skip_self and i == j)]
        scores = {j: math.exp(float(anchor.detach() @ candidates[j].detach()) / tau) for j in others}
        if terms := [-math.log(scores[j] / sum(scores.values())) for j in others if is_positive(i, j)]:
            per_anchor.append(sum(terms) / len(terms))
    return sum(per_anchor) / len(per_anchor)


def test_contrastive_losses_agree_with_loops():
    z, labels = unit(7, 5), torch.tensor([0, 1, 0, 2, 1, 0, 3])
    expected = loop_contrast(z, z, lambda i, j: labels[i] == labels[j], 0.07, True)
    assert losses.supervised_contrast(z, labels, 0.07).item() == pytest.approx(expected, rel=1e-5)

    views = unit(3, 4, 5)
    for all_anchors, anchors in [(False, views[0]), (True, views.flatten(0, 1))]:
        expected = loop_contrast(anchors, views.flatten(0, 1), lambda i, j: i % 4 == j % 4, 0.07, True)
        assert losses.domain_augmentation_loss(views, 0.07, all_anchors).item() == pytest.approx(expected, rel=1e-5)

    prototypes, classes = unit(8, 5), torch.arange(4).repeat(2)
    expected = loop_contrast(z, prototypes, lambda i, j: labels[i] == j % 4, 0.07, False)
    assert losses.semantic_matching_loss(z, labels, prototypes, classes, 0.07).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_knowledge_vote_by_hand():
    first = torch.tensor([[0.99, 0.99, 0.8], [0.1, 0.2, 0.4], [0.1, 0.2, 0.4]])  # (source, image) for class 0
    vote = knowledge_vote(torch.stack([first, 1 - first], dim=2), gate=0.85)
    assert vote.labels.tolist() == [1, 0, 1]  # outvoted; alone above the gate; all below it
    assert vote.mask.tolist() == [True, True, False]
    assert vote.score.tolist() == pytest.approx([1.8, 0.99, 1.2])


def test_vote_loss_by_hand():
    logits = torch.tensor([[0.75, 0.25], [0.5, 0.5]]).log()
    vote = Vote(torch.tensor([0, 1]), torch.tensor([True, False]), None)
    assert vote_loss(logits, vote).item() == pytest.approx(-math.log(0.75) / 2)
    mix = Mix(torch.tensor([0.4, 1.0]), torch.tensor([1, 0]))
    assert vote_loss(logits, vote, mix).item() == pytest.approx(-(0.4 * math.log(0.75) + 0.6 * math.log(0.25)) / 2)
    assert mix.dominant(vote.labels).tolist() == [1, 1]


def test_mixup_and_ssrt_by_hand():
    p, q, partner = torch.tensor([[0.75, 0.25], [0.5, 0.5]]), torch.full((2, 2), 0.5), torch.tensor([1, 0])
    unmixed = Mix(torch.ones(2), partner)
    assert losses.mixup_loss(unmixed(p).log(), unmixed(p)).item() == pytest.approx(-(p * p.log()).sum().item() / 2)
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert losses.divergence_loss(p.log(), q.log()).item() == pytest.approx(divergence / 2, rel=1e-5)
    assert losses.divergence_loss(p.log(), q.log(), threshold=0.6).item() == pytest.approx(divergence, rel=1e-5)
    state = torch.tensor([1.0, 4.0], requires_grad=True)
    assert losses.offset_tokens(state, partner, 1).tolist() == [-2, 7]
    assert losses.offset_tokens(state, partner, 0).tolist() == [1, 4]
    assert torch.autograd.grad(losses.offset_tokens(state, partner, 1)[0], state)[0].tolist() == [1, 0]


def test_cosine_classifier():
    model = halves("fdac")[1].model
    model.lengths.data = torch.tensor([[1.0], [2.0], [3.0]])
    features = torch.randn(1, 32)
    expected = F.cosine_similarity(features, model.directions) * torch.tensor([1, 2, 3]) / 0.05
    torch.testing.assert_close(model.classify(7 * features)[0], expected)


def test_block_choice():
    whole, top = (SimpleNamespace(blocks=[0] * n, frozen_blocks=12 - n, has_one_width=True) for n in (12, 2))
    assert candidate_blocks("late", whole) == [6, 7, 8, 9, 10, 11, 12]
    assert candidate_blocks("early", whole) == [1, 2, 3, 4, 5]
    assert candidate_blocks("3,9", whole) == [3, 9]
    assert [candidate_blocks(choice, top) for choice in ("all", "early", "12")] == [[1, 2], [1], [2]]
    assert candidate_blocks("late", SimpleNamespace(blocks=[0] * 16, frozen_blocks=0, has_one_width=False)) == [16]
    with pytest.raises(UserError, match="trainable blocks are 11 to 12"):
        candidate_blocks("10", top)


def target(settings):
    server, client = halves("fdac", settings, name="tinted", labelled=False)
    client.received = {f"source/{name}": jittered(server.weights, 0.3) for name in ("plain", "slanted")}
    return client


def test_the_target_loss_is_equation_7_and_sources_get_no_gradient(tiny_vit):
    client = target(tiny_vit | {"lambda1": 0.2, "lambda2": 0.5})
    client.adapt()
    model, teachers, batch = client.model, list(client.teachers.values()), next(client.data.in_order())
    for name, teacher in client.teachers.items():
        assert same(client.received[f"source/{name}"], teacher.state_dict())
        assert all(p.grad is None for p in teacher.parameters())

    vote = knowledge_vote(torch.stack([teacher(batch.x).softmax(1) for teacher in teachers]), 0.85)
    assert vote.mask.any()
    augmentation, states = 0, [batch.x] * 3
    for block in range(2):
        states = [each.trunk.blocks[block](state) for each, state in zip([model, *teachers], states, strict=True)]
        z = F.normalize(model.projector(torch.cat(states)[:, 1:].mean(1)), dim=1)
        augmentation += loop_contrast(z[:12], z, lambda i, j: i == j % 12, 0.07, True) / 2
    z = F.normalize(model.projector(model.trunk.norm(states[0])[:, 1:].mean(1)), dim=1)
    prototypes = F.normalize(model.projector(torch.cat([teacher.prototypes for teacher in teachers])), dim=1)
    matching = loop_contrast(z, prototypes, lambda i, j: vote.labels[i] == j % 3, 0.07, False)
    expected = 0.2 * augmentation + 0.5 * matching + vote_loss(model(batch.x), vote).item()
    assert client.target_loss(batch).item() == pytest.approx(expected, rel=1e-4)


def test_every_term_and_variant_moves_the_backbone_its_own_way(tiny_vit):
    changes = [{}, {"lambda1": 0}, {"lambda2": 0}, {"lambda-t": 0}, {"variant": "released"}]
    changes += [{"variant": "released", key: 0} for key in ("lambda1", "lambda2")]
    changes += [{"blocks": choice} for choice in ("3", "4", "random")]
    changes += [{"augmentation": kind} for kind in ("mixup", "ssrt", "ssrt-original")]
    outcomes = set()
    for change in changes:
        torch.manual_seed(0)
        weights = target(tiny_vit | {"local-epochs": 3} | change).adapt().weights
        outcomes.add(weights["trunk.blocks.0.attn.qkv.weight"].numpy().tobytes())
    assert len(outcomes) == len(changes)


def test_a_round_is_sources_then_target_then_an_equal_average(run):
    finished = run("fdac", intercept=(traffic := Traffic()))
    last = traffic.of(round=2)
    assert [config["client"] for config, _, _ in last] == ["plain", "slanted", "tinted"]
    for config, _, up in last[:2]:
        assert same(up["weights"], last[2][1][f"source/{config['client']}"])
    assert same(average([up["weights"] for _, _, up in last]), finished.weights)
    assert select(load_groups(finished.folder / "sites/tinted/2-1.safetensors")[0]["momentum"], "trunk")


def test_the_targets_momentum_carries_over():
    weights = []
    for state in ({}, {"momentum": {"lengths": torch.ones(3, 1)}}):
        torch.manual_seed(0)
        client = target({"batch-size": 12})
        client.state = state
        weights.append(client.adapt().weights["lengths"])
    torch.testing.assert_close(weights[0] - weights[1], torch.full((3, 1), 0.01 * 0.9**2))


def test_local_epochs_set_the_work_between_aggregations(run):
    weights = run("pl", {"rounds": 1, "local-epochs": 4, "steps-per-epoch": 2}).weights
    assert weights["trunk.stem.0.1.num_batches_tracked"] == 8


def test_a_target_without_labels_gives_the_same_model_and_no_accuracy(run, own_digits):
    labelled = run("fdac")
    for number, path in enumerate(image_files(own_digits / "tinted")[::-1]):
        path.rename(own_digits / "tinted" / f"{number}.png")
    unlabelled = run("fdac", {"data": str(own_digits)})
    assert same(labelled.weights, unlabelled.weights)
    assert unlabelled.results["target_accuracy"] is None
    assert labelled.results["target_accuracy"] is not None
