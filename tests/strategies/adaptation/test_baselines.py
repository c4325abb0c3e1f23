import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from fedshift.common.errors import RunError
from fedshift.common.method import Turn, Update, average, select
from fedshift.datasets.folders.class_folders import image_files
from fedshift.strategies.adaptation import cpga, fada
from fedshift.strategies.adaptation.decision import joint_labels
from fedshift.strategies.adaptation.fade import group_loss
from fedshift.strategies.adaptation.kd3a import consensus_focus, domain_shares
from fedshift.strategies.adaptation.shot import shot_loss
from fedshift.strategies.adaptation.source_free import Clusters, cluster
from fedshift.strategies.adaptation.transda import distillation_loss
from fedshift.strategies.adaptation.vote import knowledge_vote
from tests.support.helpers import PUBLISHED, Traffic, halves, jittered, same


@pytest.fixture
def run(run):
    """The algorithms as they are published."""
    return lambda method, settings=None, **more: run(method, PUBLISHED | (settings or {}), **more)


def at_target(method, settings=None, **more):
    return halves(method, settings, name="tinted", labelled=False, **more)


def test_source_only_averages_equally_and_ignores_the_target(run, own_digits):
    for path in image_files(own_digits / "plain")[::2]:
        path.unlink()
    first = run("source-only", {"data": str(own_digits)}, intercept=(traffic := Traffic()))
    assert same(first.weights, average([up["weights"] for _, _, up in traffic.of(round=2)]))
    for path in image_files(own_digits / "tinted"):
        Image.new("RGB", (16, 16)).save(path)
    assert same(first.weights, run("source-only", {"data": str(own_digits)}).weights)


def test_pl_follows_the_mean_logit_not_the_majority():
    _, client = at_target("pl")
    batch = next(client.data.in_order())
    votes = torch.tensor([[0.0, 1, 0], [0, 1, 0], [0, 0, 9]])
    client.teachers = {n: lambda x, row=row: row.expand(len(x), 3) for n, row in enumerate(votes)}
    torch.testing.assert_close(client.target_loss(batch), -client.model(batch.x).log_softmax(1)[:, 2].mean())


@given(st.integers(1, 3), st.integers(0, 999))
def test_consensus_focus_is_the_shapley_value(sources, seed):
    p = (4 * torch.randn(sources, 20, 3, generator=torch.Generator().manual_seed(seed))).softmax(2)
    p = torch.cat([p, torch.full((1, 20, 3), 1 / 3)])  # a source that never passes the gate

    def worth(group):
        vote = knowledge_vote(p[list(group)], 0.9) if group else None
        return float(vote.score[vote.mask].sum()) if vote else 0.0

    orders, expected = list(itertools.permutations(range(len(p)))), torch.zeros(len(p))
    for order in orders:
        for place, source in enumerate(order):
            expected[source] += (worth(order[: place + 1]) - worth(order[:place])) / len(orders)
    torch.testing.assert_close(consensus_focus(p, 0.9, exact_up_to=8), expected, atol=1e-3, rtol=1e-4)


def test_sampled_focus_is_close_to_the_exact_one_and_serves_many_sources():
    truth, skill = F.one_hot(torch.arange(200) % 5).float(), torch.linspace(0, 8, 9)[:, None, None]
    p = (skill * truth + 2 * torch.randn(9, 200, 5)).softmax(2)
    exact, sampled = (consensus_focus(p, 0.9, exact_up_to) for exact_up_to in (9, 8))
    assert not torch.equal(exact, sampled)
    assert float(sampled.sum()) == pytest.approx(float(exact.sum()), rel=1e-4)
    torch.testing.assert_close(sampled / sampled.sum(), exact / exact.sum(), atol=0.005, rtol=0)
    assert consensus_focus(p.repeat(5, 1, 1), 0.9, 8).shape == (45,)  # Exactly, that would be 2⁴⁵ votes.


def test_kd3a_weights_gate_and_private_classifiers(run):
    assert domain_shares(torch.zeros(2), torch.tensor(0.0)).tolist() == [0.5, 0.5, 0]
    server, _ = halves("kd3a")

    def merged(focus):
        plain, slanted, tinted = ({"trunk.w": torch.eye(3)[n], "head.w": torch.tensor(n)} for n in range(3))
        consensus = {"focus": torch.tensor(focus), "agreement": torch.tensor(0.6)}
        sources = [Update("plain", 1, {"weights": plain}), Update("slanted", 1, {"weights": slanted})]
        return server.merge(sources, Update("tinted", 1, {"weights": tinted, "consensus": consensus}))

    assert merged([3.0, 1.0])["trunk.w"].tolist() == pytest.approx([0.6, 0.2, 0.2])
    second = merged([0.0, 1.0])
    assert second["trunk.w"].tolist() == pytest.approx([0.54, 0.26, 0.2])
    assert second["head.w"] == 2
    gates = [halves("kd3a", {"rounds": 3}, turn=Turn(round=n))[1].gate for n in (1, 2, 3)]
    assert gates == pytest.approx([0.9, 0.925, 0.95])

    _, source = halves("kd3a", {"lr": 1e-12})
    source.state["head"] = {"weight": torch.ones(3, 32), "bias": torch.ones(3)}
    assert torch.allclose(source.train().weights["head.weight"], torch.ones(3, 32))
    assert not same(
        run("kd3a", {"gate-start": 0, "gate-end": 0}).weights, run("kd3a", {"gate-start": 1, "gate-end": 1}).weights
    )


@pytest.mark.parametrize("mixup", [True, False])
def test_kd3a_learns_the_plain_vote_only_without_mixup(mixup):
    _, client = at_target("kd3a", {"mixup": mixup})
    batch, labels = next(client.data.in_order()), torch.arange(12) % 3
    client.teachers, client.seen = {"plain": lambda x: 99.0 * F.one_hot(labels)}, []
    torch.manual_seed(0)
    assert torch.allclose(client.target_loss(batch), F.cross_entropy(client.model(batch.x), labels)) != mixup


def test_shot_loss_by_hand():
    labels = torch.arange(4)
    assert shot_loss(100 * torch.eye(4), labels, 0.3).item() == pytest.approx(-math.log(4))
    assert shot_loss(torch.zeros(4, 4), labels, 0.3).item() == pytest.approx(0.3 * math.log(4))


def test_centroids_correct_a_wrong_prediction_and_ignore_unpredicted_classes():
    features = torch.tensor([[5.0, 0], [5, 1], [5, -1], [0, 5], [1, 5]])
    p = torch.tensor([[0.8, 0, 0.2], [0.8, 0, 0.2], [0.2, 0.5, 0.3], [0, 0.8, 0.2], [0, 0.8, 0.2]])
    found = cluster(features, p)
    assert found.similarity().argmax(1).tolist() == [0, 0, 0, 1, 1]
    assert found.predicted.tolist() == [True, True, False]
    torch.testing.assert_close(
        found.centroids[1], (torch.tensor([0, 5, 1]) / 26**0.5 + torch.tensor([1, 5, 1]) / 27**0.5) / 2
    )


@pytest.mark.parametrize("method", ["shot", "decision", "transda", "cpga"])
def test_source_free_methods_upload_once_and_keep_their_classifiers(run, method):
    finished = run(method, {"generator-steps": 2} if method == "cpga" else {}, intercept=(traffic := Traffic()))
    assert [config["client"] for config, _, _ in traffic] == ["plain", "slanted", "tinted"]
    for place, (_, down, up) in enumerate(traffic[:2]):
        assert down == {}
        assert same(select(up["weights"], f"members.{place}.classifier"), finished.weights)
        assert not same(select(up["weights"], f"members.{place}.features.0.stem.0.0"), finished.weights)


def test_a_source_free_run_cannot_go_on_with_an_untrained_member(run):
    with pytest.raises(RunError, match="slanted: no reply"):
        run(
            "shot",
            {"round-timeout": 0.01},
            intercept=lambda m, r: None if m.content["config"]["client"] == "slanted" else r,
        )


def test_shot_relabels_every_epoch_and_averages_probabilities():
    _, client = at_target("shot", {"adapt-epochs": 3})
    calls, relabel = [], client.relabel
    client.relabel = lambda: calls.append(relabel())
    client.adapt()
    assert len(calls) == 2 * 3
    x, model = next(client.data.in_order()).x, client.model.eval()
    torch.testing.assert_close(model(x).exp(), sum(member(x).softmax(1) for member in model.members) / 2)


def test_decision_learns_shares_on_the_simplex_and_combines_logits():
    _, client = at_target("decision")
    model, x = client.model, next(client.data.in_order()).x
    before = model.shares.detach()
    client.adapt()
    assert (model.shares - before).abs().min() > 1e-5
    assert model.shares.sum().item() == pytest.approx(1)
    torch.testing.assert_close(
        model.eval()(x), sum(a * member(x) for a, member in zip(model.shares, model.members, strict=True))
    )
    assert at_target("decision", {"domains": "plain,tinted"})[1].model.shares.tolist() == [1]
    clusters = [
        Clusters(torch.tensor([[point]]), torch.tensor([[0.0], [1.0]]), torch.ones(2, dtype=bool))
        for point in (0.0, 1.0)
    ]
    assert [joint_labels(clusters, torch.tensor([a, 1 - a])).item() for a in (0.8, 0.2)] == [0, 1]


def test_transda_is_shot_without_its_lag_and_its_loss(run):
    shot = run("shot", {"rounds": 4}).weights
    assert same(shot, run("transda", {"rounds": 4, "teacher-lag": 0, "distil-weight": 0}).weights)
    assert not same(shot, run("transda", {"rounds": 4, "teacher-lag": 0}).weights)
    similarity, logits = torch.tensor([[math.log(3), 0, -math.inf]]), torch.tensor([[0.5, 0.25, 0.25]]).log()
    assert distillation_loss(logits, similarity).item() == pytest.approx(
        -(0.75 * math.log(0.5) + 0.25 * math.log(0.25)) / 3
    )


def test_the_transda_teacher_trails_the_student():
    server, client = at_target("transda", {"teacher-lag": 0.25, "adapt-epochs": 1, "batch-size": 12})
    client.adapt()
    expected = 0.25 * server.weights["members.1.features.1.weight"] + 0.75 * client.member.features[1].weight
    torch.testing.assert_close(client.teacher.features[1].weight, expected)


def test_cpga_losses_by_hand():
    eye = torch.eye(2)
    assert cpga.separation_loss(3 * eye[:1], torch.tensor([0]), eye).item() == pytest.approx(
        math.log(1 + math.exp(-0.5))
    )
    assert cpga.memory_loss(torch.tensor([[0.5, 0.5]]), torch.tensor([[0.2, 0.4]])).item() == pytest.approx(
        math.log(0.7)
    )
    bank = torch.tensor([[1.0, 0], [0, 1], [0, -1]])  # Apart from itself, the first has two equally near neighbours.
    assert cpga.neighbour_loss(bank[:1], bank, torch.tensor([0])).item() == pytest.approx(math.log(2))


def test_cpga_prototypes_are_recognised_and_each_term_counts():
    outcomes = set()
    for change in ({}, {"memory-weight": 0}, {"neighbour-weight": 0}):
        torch.manual_seed(0)
        _, client = at_target("cpga", {"generator-steps": 60, "domains": "plain,tinted", **change})
        outcomes.add(client.adapt().weights["members.0.features.1.weight"].detach().numpy().tobytes())
    assert len(outcomes) == 3
    assert client.member.classifier(client.prototypes).argmax(1).tolist() == [0, 1, 2, 0, 1, 2]
    assert client.memory.sum(1).tolist() == pytest.approx([0.19] * 12)  # two visits


def test_fade_reverses_the_extractors_gradient_only():
    _, client = at_target("fade", {"adversarial-rounds": 10}, turn=Turn(round=3))
    model, batch = client.model.eval(), next(client.data.in_order())
    watched = model.features[1].weight, model.discriminator[0].weight
    plain = torch.autograd.grad(F.softplus(model.discriminator(model.features(batch.x))).mean(), watched)
    ours = torch.autograd.grad(client.adversarial_loss(batch), watched)
    torch.testing.assert_close(ours[0], -(2 / (1 + math.exp(-1)) - 1) * plain[0], atol=1e-9, rtol=1e-3)
    torch.testing.assert_close(ours[1], plain[1])
    assert group_loss(torch.ones(2, 1), True, squared=True).item() == pytest.approx(math.log(1 + 1 / math.e) ** 2 / 2)


def test_fade_pairs_the_target_with_one_source_and_moves_half_way(run):
    finished = run("fade", {"adversarial-rounds": 6}, intercept=(traffic := Traffic()))
    assert {config["client"] for config, _, _ in traffic.of(stage="align")} == {"plain", "slanted"}
    (_, down, source), (_, _, target) = traffic.of(round=8)
    key = "discriminator.0.weight"
    torch.testing.assert_close(
        finished.weights[key], down["weights"][key] / 2 + (source["weights"][key] + target["weights"][key]) / 4
    )
    counter = "features.2.num_batches_tracked"
    assert target["weights"][counter] - down["weights"][counter] == 5


def test_fada_statistics_by_hand():
    points = torch.tensor([[1.0, 0.1], [1, -0.1], [-1, 0], [-2, 0]])
    assert fada.scatter(points, 2).item() == pytest.approx(2 * (0.2 / 1.01**0.5) / (2 * 2) / 4, rel=1e-4)
    estimate = fada.mutual_information(torch.tensor([[1.0], [3.0]]), torch.tensor([[1.0], [3.0]]).log())
    assert estimate.item() == pytest.approx(2 - math.log(2))


def test_each_fada_player_follows_its_own_loss():
    _, client = halves("fada", {"allow-per-image": True})
    shared = torch.randn(1, 32)
    client.received["features"] = {"values": shared}
    client.train()
    model, helpers, batch = client.model, client.helpers, next(client.data.in_order())

    def gradient(loss, parameter):
        return torch.autograd.grad(loss, parameter, retain_graph=True)[0]

    torch.manual_seed(1)
    total = client.loss(batch)
    torch.manual_seed(1)
    torch.randint(1, (12,))
    features = model.trunk(batch.x)
    parts = model.disentangler(features)
    invariant, specific = parts.chunk(2, 1)
    is_source = helpers.domain_identifier(features).sigmoid()
    identify = -is_source.log().mean() - (1 - helpers.domain_identifier(shared).sigmoid()).log().mean()
    shuffled = torch.cat([invariant, specific[torch.randperm(12)]], 1)
    information = helpers.critic(parts).mean() - helpers.critic(shuffled).exp().mean().log()
    guess = helpers.class_identifier(specific)
    classes = F.cross_entropy(model.classifier(invariant), batch.y) + F.cross_entropy(guess, batch.y)
    rebuild = F.mse_loss(helpers.reconstructor(parts), features.detach())
    confusion = (guess.softmax(1) * guess.log_softmax(1)).sum(1).mean()
    extractor = classes - 0.1 * is_source.log().mean() + 0.01 * (confusion + information + rebuild)
    for parameter, loss in [
        (helpers.domain_identifier[0].weight, identify),
        (helpers.class_identifier[0].weight, classes),
        (helpers.critic[0].weight, -0.01 * information),
        (helpers.reconstructor[0].weight, 0.01 * rebuild),
        (model.trunk.stem[0][0].weight, extractor),
    ]:
        torch.testing.assert_close(gradient(total, parameter), gradient(loss, parameter), atol=1e-6, rtol=1e-3)


def test_fada_attends_to_the_source_that_tightens_the_clusters(tiny_vit):
    def attention(second):
        server, client = at_target("fada", tiny_vit | {"allow-per-image": True})
        first, identifier = jittered(server.weights, 0.3), fada.mlp(24, 1).state_dict()
        client.received = {"source/plain": first, "source/slanted": first | second}
        client.received |= {"identifier/plain": identifier, "identifier/slanted": identifier}
        client.adapt()
        assert not same(select(average([first, first | second], client.attention), "trunk"), client.model.state_dict())
        return client.attention

    assert attention({}) == [0.5, 0.5]
    assert attention({"trunk.norm.bias": torch.full((24,), 100.0)})[1] > 0.5


def test_fade_voids_a_round_whose_source_fails(run):
    def lose_sources(message, reply):
        return None if message.content["config"].get("stage") == "align" else reply

    voided = run("fade", {"adversarial-rounds": 2, "round-timeout": 0.01}, intercept=lose_sources)
    assert same(voided.weights, run("fade", {"adversarial-rounds": 0}).weights)


def test_a_source_recovers_from_a_diverged_round(run, monkeypatch):
    def loss(client, batch):
        diverges = (client.name, client.turn.round) == ("plain", 1)
        return F.cross_entropy(client.model(batch.x), batch.y) * (math.nan if diverges else 1)

    monkeypatch.setattr("fedshift.strategies.adaptation.kd3a.KD3AClient.loss", loss)
    assert [row["stages"][0]["clients"] for row in run("kd3a").metrics] == [["slanted"], ["plain", "slanted"]]
