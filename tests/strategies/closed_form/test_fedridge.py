"""The closed-form head against scikit-learn, and each shard counted once."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import kneighbors_graph

import fedshift
from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.common.errors import RunError
from fedshift.common.method import Replies, Update, gaussian_head
from fedshift.common.storage.tensor_files import load_groups
from fedshift.strategies import find_method
from fedshift.strategies.closed_form.graph import NeighbourGraph
from fedshift.strategies.closed_form.self_training import Options, confident_weights, fit_like, self_train
from fedshift.strategies.closed_form.shift import separation, site_offset, with_equal_classes
from fedshift.strategies.closed_form.solver import Statistics, as_head, as_weights, solve
from fedshift.strategies.closed_form.sums import measure
from tests.support.helpers import Traffic, configure, halves, same, short_settings, tensor_images

RANDOM = {"backbone": "random-conv", "min-shard": 0, "class-weight": "none", "cv-folds": 1}


def measured(model, images):
    return measure(model.features, model.head, images, torch.zeros(len(images), dtype=torch.int64), 1)[0]


def pooled_head(features, labels, classes, ridge):
    features = features.numpy()
    fitted = Ridge(alpha=ridge * features.var(0).sum()).fit(features, np.eye(classes)[labels.numpy()])
    return fitted.coef_, fitted.intercept_


def assert_is_pooled(weights, features, labels, classes, ridge):
    coefficients, intercept = pooled_head(features, labels, classes, ridge)
    np.testing.assert_allclose(weights["head.weight"], coefficients, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(weights["head.bias"], intercept, rtol=1e-5, atol=1e-6)


def counted(finished):
    return int(load_groups(finished.folder / "checkpoint.safetensors")[0]["state/statistics"]["counts"].sum())


@given(
    st.permutations(range(40)),
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=2, max_size=3).filter(
        lambda tasks: sum(map(sum, tasks)) <= 40
    ),
    st.sampled_from([0.01, 1.0]),
    st.sampled_from([0, 20]),
)
def test_any_split_and_order_gives_the_pooled_head(order, tasks, ridge, expansion):
    settings = RANDOM | {"backbone-width": 1, "ridge": ridge, "expansion": expansion}
    server, client = halves("fedridge", settings, count=1)
    x = torch.randn(40, 8, 1, 1, generator=torch.Generator().manual_seed(0))
    labels, rest = torch.arange(40) % 3, list(order)

    def upload(rows):
        statistics = measured(client.model, tensor_images(x[rows], labels[rows]))
        return Update("any", len(rows), {"statistics": statistics.as_record()})

    for sizes in tasks:
        weights = server.aggregate([upload([rest.pop() for _ in range(size)]) for size in sizes])
    used = sorted(set(order) - set(rest))
    assert_is_pooled(weights, client.model.features(x[used]), labels[used], 3, ridge)
    assert same(weights, halves("fedridge", settings, count=1)[0].aggregate([upload(used)]))


@given(
    st.lists(st.sets(st.sampled_from("abcde"), min_size=2).map(sorted), min_size=2, max_size=4),
    st.sets(st.integers(0, 3), max_size=2),
)
def test_any_order_of_domains_and_classes_and_any_withdrawal_give_the_pooled_head(domains, leaving):
    """Each domain continues the run before it, with the classes that it happens to have."""
    config = configure(**short_settings("fedridge", RANDOM | {"backbone-width": 1, "ridge": 0.1}))
    classes, server, sent = (), None, []
    for task, held in enumerate(domains):
        settings = config.settings.model_copy(update={"earlier_classes": classes})
        classes += tuple(name for name in held if name not in classes)
        setup, _, model = replace(config, settings=settings).build(classes)
        earlier, server = server, config.method.server(setup, model)
        if earlier:
            server.inherit(earlier.weights, earlier.state)
        x, names = torch.randn(9, 8, 1, 1, generator=torch.Generator().manual_seed(task)), (held * 5)[:9]
        record = measured(model, tensor_images(x, torch.tensor([classes.index(name) for name in names]))).as_record()
        sent.append((Replies({"statistics": record}, []), classes, model.features(x), names))
        server.weights = server.finish_stage(sent[-1][0])

    leaving = leaving & set(range(len(domains) - 1))
    kept = [classes[place] for place in server.withdraw([sent[task][:2] for task in leaving])]
    staying = [each for task, each in enumerate(sent) if task not in leaving]
    names = [name for *_, names in staying for name in names]
    assert set(kept) == set(names)
    features, labels = torch.cat([each[2] for each in staying]), torch.tensor([kept.index(name) for name in names])
    assert_is_pooled(server.weights, features, labels, len(kept), 0.1)


@pytest.mark.parametrize("noise", [0.3, 3.0])
def test_the_automatic_ridge_has_the_highest_evidence(noise):
    labels = torch.arange(60) % 3
    features = (torch.randn(3, 25)[labels] + noise * torch.randn(60, 25)).double()
    statistics = Statistics.empty(25, 3)
    statistics.add(features, labels)
    basis = np.linalg.svd(np.ones((1, 60)))[2][1:]  # what is left of the images once the intercept is fitted
    x, y = basis @ features.numpy(), basis @ np.eye(3)[labels]

    def evidence(ridge):
        kernel = np.eye(59) + x @ x.T / (ridge * features.numpy().var(0).sum())
        scale = np.trace(y.T @ np.linalg.solve(kernel, y)) / y.size
        return multivariate_normal(cov=scale * kernel).logpdf(y.T).sum()

    assert solve(statistics, "auto")["ridge"].item() == pytest.approx(max(10 ** (np.arange(-8, 9) / 2), key=evidence))


@pytest.mark.parametrize("retain", ["previous", "all"])
def test_a_run_equals_joint_training_on_the_shards_that_were_not_withheld(run, digits, retain):
    settings = RANDOM | {"ridge": 0.1, "min-shard": 6, "retain": retain, "data": str(digits)}
    finished, site = run("fedridge", settings), SimulatedRuntime(configure(**short_settings("fedridge", settings)))
    shards = [
        {domain: rows[domain]}
        for holdings in site.population.values()
        for domain, rows in zip(site.corpus.order, holdings.train, strict=True)
        if domain in rows
    ]
    accepted = [images for shard in shards if len(images := site.images(shard, labelled=True)) >= 6]
    model = site.fresh_model()
    features = torch.cat([images.outputs(model, model.features) for images in accepted])
    assert_is_pooled(finished.weights, features, torch.cat([images.labels for images in accepted]), 4, 0.1)
    assert finished.results["withheld_images"] == 3 * 19 - len(features) > 0


def test_a_withheld_shard_sends_nothing_but_its_size(run):
    finished = run("fedridge", RANDOM | {"min-shard": 6}, intercept=(traffic := Traffic()))
    withheld = {(row["task"] - 1, name) for row in finished.metrics for name in row["stages"][0]["withheld"]}
    assert withheld == {(config["task"], config["client"]) for config, _, up in traffic if not up} != set()
    with pytest.raises(RunError, match="than min-shard allows"):
        run("fedridge", RANDOM | {"min-shard": 100})


def test_lost_replies_are_asked_for_again_and_counted_once(run):
    asked = []

    def lose_each_first_reply_of_one_client(message, reply):
        config = message.content["config"]
        if config.get("stage") != "upload":
            return reply
        asked.append(key := (config["task"], config["client"]))
        return None if key[1] == "client-0001" and asked.count(key) == 1 else reply

    lossy = run("fedridge", RANDOM | {"round-timeout": 1e-3}, intercept=lose_each_first_reply_of_one_client)
    assert {key[1] for key in asked if asked.count(key) > 1} == {"client-0001"}
    assert counted(lossy) == 3 * 19
    assert lossy.results["dropped_replies"] == 0
    assert same(lossy.weights, run("fedridge", RANDOM).weights)


def test_the_order_of_the_domains_changes_no_bit(run):
    backwards = run("fedridge", RANDOM | {"domains": "tinted,slanted,plain", "clients": 5})
    assert same(backwards.weights, run("fedridge", RANDOM).weights)


def test_a_pretrained_backbone_is_frozen_and_sees_224_px():
    settings = configure(method="fedridge", backbone="dinov2-small").settings
    assert (settings.image_size, settings.trainable_blocks, settings.augment) == (224, 0, "none")
    assert configure(method="fedridge", dataset="pacs", data="/pacs").settings.backbone == "random-conv"


@pytest.mark.parametrize("mirror", [True, False])
def test_random_features_ignore_mirroring_only_if_asked(mirror):
    backbone = configure(method="fedridge", mirror=mirror).build(("a", "b"))[1]
    pixels = torch.randint(256, (2, 48, 48, 3), dtype=torch.uint8)
    assert torch.allclose(backbone.prepare(pixels), backbone.prepare(pixels.flip(2)), atol=1e-6) == mirror


def test_propagation_approaches_its_closed_form_on_the_graph_of_nearest_neighbours():
    features, start = torch.randn(30, 5).double(), torch.rand(30, 3).double().softmax(1)
    cosines = cosine_similarity(features - features.mean(0))
    links = kneighbors_graph(features - features.mean(0), 4, metric="cosine").toarray() * cosines.clip(0) ** 3
    links = links + links.T
    expected = links / np.sqrt(np.outer(links.sum(1), links.sum(1)))
    graph = NeighbourGraph(features, 4)
    np.testing.assert_allclose(graph.matrix.to_dense(), expected, atol=1e-5)
    limit = np.linalg.solve(np.eye(30) - 0.5 * expected, start.numpy())
    np.testing.assert_allclose(graph.propagate(start, 0.5), limit / limit.sum(1, keepdims=True), atol=1e-4)


def test_each_predicted_class_weighs_the_same():
    first = torch.tensor([0.9, 0.6, 0.8, 0.7, 0.2])
    assert confident_weights(torch.stack([first, 1 - first], 1), 0.5).tolist() == [0.25, 0, 0.25, 0, 0.5]


def self_trained(sources, start, target):
    ridge = float(start["ridge"])
    fit = fit_like(as_head(start), sources, ridge, is_gaussian=False)
    return as_weights(self_train(sources, fit, ridge, target, Options()), ridge)


def test_a_gaussian_head_gains_by_self_training_too():
    sources, (target, truth) = sums_of(*blobs([600, 300, 100], apart=5)), blobs([50, 200, 200], apart=5)
    target = target + torch.randn(40).double().index_copy(0, torch.arange(3), torch.tensor([2.5, 0, -1]).double())
    start = gaussian_head(sources, 0.1)
    adapted = self_train(sources, fit_like(start, sources, 0.1, is_gaussian=True), 0.1, target, Options())
    before, after = (float((head(target).argmax(1) == truth).float().mean()) for head in (start, adapted))
    assert after > before + 0.05


def test_self_training_undoes_a_shift_without_evening_out_a_rare_class():
    centres, labels = 4 * torch.eye(3, 10).double(), torch.arange(300) % 3
    sources = Statistics.empty(10, 3)
    sources.add(centres[labels] + 0.4 * torch.randn(300, 10), labels)
    truth = torch.tensor([0] * 140 + [1] * 140 + [2] * 20)
    target = centres[truth] + 0.4 * torch.randn(300, 10) + 0.45 * (centres[0] - centres[1])

    def accuracy(head):
        return ((target.float() @ head["head.weight"].T + head["head.bias"]).argmax(1) == truth).float().mean()

    start = solve(sources, "auto")
    assert accuracy(start) < 0.95
    assert accuracy(self_trained(sources, start, target)) > 0.99


def blobs(counts, apart, width=40):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return apart * torch.eye(len(counts), width).double()[labels] + torch.randn(len(labels), width), labels


def sums_of(features, labels, classes=None):
    statistics = Statistics.empty(features.shape[1], classes or int(labels.max()) + 1)
    statistics.add(features, labels)
    return statistics


def labelled_by(head, features):
    return (features.float() @ head["head.weight"].T + head["head.bias"]).argmax(1)


def test_equal_classes_and_their_separation_by_hand():
    """Means of 1 and 7 with a scatter of 2 around them, and a class without images."""
    even = with_equal_classes(sums_of(torch.tensor([[0.0], [1], [2], [7]]).double(), torch.tensor([0, 0, 0, 2]), 3))
    assert (even.counts.tolist(), even.sums.tolist()) == ([2, 0, 2], [[2, 0, 14]])
    assert float(even.scatter) == pytest.approx(2 + 4 * 9)
    assert separation(even) == pytest.approx(36 / 38)


def test_another_mix_of_classes_is_no_offset_and_another_look_is():
    sources = sums_of(*blobs([2000] * 4, apart=5))
    assert site_offset(sources, 0.1, blobs([3000, 1000, 0, 0], apart=5)[0].mean(0)).norm() < 0.2
    look = torch.randn(40).double().index_fill(0, torch.arange(4), 0)
    assert (site_offset(sources, 0.1, sources.mean + look) - look).norm() < 0.2


def test_a_target_that_lacks_most_classes_gains():
    sources, (target, truth) = sums_of(*blobs([300] * 6, apart=2.5)), blobs([200, 200], apart=2.5)
    start = solve(sources, "auto")
    adapted = self_trained(sources, start, target)
    before, after = (float((labelled_by(head, target) == truth).float().mean()) for head in (start, adapted))
    assert after > before + 0.03


def test_without_clusters_only_the_offset_goes_and_the_ranking_stays():
    sources, (target, truth) = sums_of(*blobs([1400, 700], apart=1)), blobs([300, 300], apart=1)
    target = target + 2 * torch.randn(40).index_copy(0, torch.arange(2), torch.tensor([1.0, -1]))
    start = solve(sources, "auto")
    adapted = self_trained(sources, start, target)
    before, after = (float((labelled_by(head, target) == truth).float().mean()) for head in (start, adapted))
    assert before < 0.55
    assert after > 0.72
    assert cosine_similarity(start["head.weight"][:1], adapted["head.weight"][:1]) > 0.9999


@pytest.mark.parametrize("images", [1, 2, 11])
def test_a_tiny_target_and_a_class_that_no_source_has_give_a_finite_head(images):
    sources = sums_of(*blobs([50, 50], apart=8), classes=3)
    head = self_trained(sources, solve(sources, "auto"), blobs([images], apart=8)[0])
    assert all(tensor.isfinite().all() for tensor in head.values())


@pytest.mark.parametrize("stored", ["", "cautious = true\n", "cautious = false\n"])
def test_a_stored_run_of_either_variant_opens_and_predicts_as_before(run, digits, stored):
    folder = run("fedridge-adapt", RANDOM).folder
    expected = fedshift.load(folder).predict(digits / "tinted")
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("format-version = 2", "format-version = 1") + stored)
    assert fedshift.load(folder).predict(digits / "tinted") == expected
    assert plan(gather(None, {}, folder, resume=True), find_method).config.options.refits == 5


def test_adaptation_sends_each_source_once_and_only_a_head_back(run):
    finished = run("fedridge-adapt", RANDOM, intercept=(traffic := Traffic()))
    sent = [(config["client"], list(up)) for config, _, up in traffic]
    assert sent == [("plain", ["statistics"]), ("slanted", ["statistics"]), ("tinted", ["weights"])]
    assert all("pooled_accuracy" in row for row in finished.metrics)
    assert configure(method="fedridge-adapt").settings.backbone == "random-conv"
    real = configure(method="fedridge-adapt", data="/any").settings
    assert (real.backbone, real.image_size) == ("facebook/dinov2-small", 224)
