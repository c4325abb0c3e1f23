import shutil

import pytest
import torch

import fedshift
from fedshift.common.errors import UserError
from fedshift.common.method import Images, Replies, select
from fedshift.common.method.server import returns_of
from fedshift.common.privacy.protocol import MASKED
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.adapt import adapt
from fedshift.model.predict import Predictor
from fedshift.strategies.tuned.client import FOLDS, warming_up
from tests.support.helpers import Traffic, configure, go_on, halves, jittered, same, short_run
from tests.support.sites import ONE_EACH, TWO_AND_ONE, Sites

DOMAINS = ("plain", "slanted", "tinted")
STAGES = ("train", "upload", "sum_learnt", "check")
WITH_EXPERTS = {"domains": DOMAINS, "blend": 0.5}
FILTERS = {"backbone": "random-conv", "backbone-width": 64, "trainable-blocks": 0}  # those beside a ResNet10 of width 4


def probabilities(run, domain="slanted", **more):
    return Predictor(run.folder, **more).probabilities(image_files(demo_folder() / domain)[::15])


@pytest.fixture(scope="module")
def in_turn(tmp_path_factory):
    return short_run("fedtune", WITH_EXPERTS, tmp_path_factory.mktemp("in-turn") / "run")


def play(server, client, stage, noise=0.0):
    """One stage with one client. Return what it sent."""
    server.turn = client.turn = type(server.turn)(server.turn.task, 1, stage)
    client.model.load_state_dict(server.weights)
    client.received = server.broadcast()
    records = getattr(client, stage)().records
    server.weights = server.finish_stage(Replies(records, [], noise))
    return {name: {key: tensor.clone() for key, tensor in record.items()} for name, record in records.items()}


def with_other_held_out_labels(images):
    is_held_out = images.folds(FOLDS) == FOLDS - 1
    x = torch.cat([batch.x for batch in images.in_order()])
    return Images(lambda index, augmented: x[index], len(x), (images.labels + is_held_out) % 3)


def test_held_out_images_reach_only_the_check_and_the_final_frozen_head():
    sent = []
    for change in (lambda images: images, with_other_held_out_labels):
        server, client = halves("fedtune", count=30)
        client.data = change(client.data)
        torch.manual_seed(0)
        sent.append({name: play(server, client, name) for name in STAGES})
    first, second = sent
    assert same(first["train"]["learner"], second["train"]["learner"])
    assert same(first["sum_learnt"]["expert"], second["sum_learnt"]["expert"])
    assert not same(first["upload"]["statistics"], second["upload"]["statistics"])
    assert not same(first["check"]["losses"], second["check"]["losses"])


@pytest.mark.parametrize(
    ("kind", "expected"), [(torch.optim.AdamW, [0.2, 0.4, 0.6, 0.8, 1, 1]), (torch.optim.SGD, [1] * 6)]
)
def test_only_adamw_warms_up(kind, expected):
    optimizer = kind([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    rates = []
    for _ in warming_up(optimizer, iter(range(6))):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
    assert rates == pytest.approx(expected)


def test_a_client_whose_patients_are_all_held_out_takes_no_step():
    server, client = halves("fedtune")
    client.data = client.data.subset(torch.tensor([4, 9]))
    before = dict(server.weights)
    play(server, client, "train")
    assert same(before, server.weights)


def test_a_domain_with_one_class_gets_no_expert():
    server, client = halves("fedtune", {"blend": 0.5}, count=30)
    client.data = client.data.subset((client.data.labels == 0).nonzero()[:, 0])
    for stage in ("upload", "sum_learnt"):
        play(server, client, stage)
    assert server.weights["experts.0.blend"].tolist() == [1, 0]


def test_every_record_is_a_sum_or_a_mean():
    server = type(halves("fedtune")[0])
    reductions = {sent.reduce for stage in server.declared_stages for sent in returns_of(server, stage.name).values()}
    assert reductions == {"sum", "mean"}


def test_it_needs_a_copy_to_train():
    with pytest.raises(UserError, match="copy-size cannot be 0"):
        halves("fedtune", {"copy-size": 0})


def test_on_ones_own_images_the_frozen_side_is_fedridges():
    tuned, ridge = (configure(method=name, data="images", scenario="cross-silo") for name in ("fedtune", "fedridge"))
    keys = {"backbone", "readout", "image_size", "fit", "augment", "class_weight", "site_heads"}
    assert tuned.settings.model_dump(include=keys) == ridge.settings.model_dump(include=keys)
    assert tuned.options.expansion == ridge.options.expansion
    assert tuned.settings.caches_frozen


@pytest.mark.runs
@pytest.mark.xdist_group("fedtune in turn")
class TestInTurn:
    def test_a_later_domain_changes_no_earlier_expert(self, in_turn):
        after_the_first = Predictor(in_turn.folder, task=1).model.state_dict()
        expert = select(after_the_first, "experts.0.trunk.", "experts.0.head.", "experts.0.blend")
        assert same(expert, in_turn.weights)

    def test_a_later_domain_trains_the_features_further(self, in_turn):
        kernels = [in_turn.weights[f"experts.{task}.trunk.stem.0.0.weight"] for task in range(3)]
        assert not kernels[0].equal(kernels[1])
        assert not kernels[1].equal(kernels[2])
        assert kernels[2].equal(in_turn.weights["learner.trunk.stem.0.0.weight"])

    def test_the_router_sends_an_image_to_its_domains_expert(self, in_turn):
        predictor = Predictor(in_turn.folder)
        model = predictor.model
        for task, domain in enumerate(DOMAINS):
            (x,) = predictor._batches(image_files(demo_folder() / domain)[::15], 1000, None)
            routes = torch.cat([expert.route(model.features(x).float()) for expert in model.experts], dim=1)
            assert (routes.argmax(1) == task).float().mean() > 0.7

    def test_what_clients_keep_of_earlier_domains_is_never_used(self, in_turn, tmp_path):
        assert in_turn.results["scenario"] == "incremental"
        keeping_nothing = short_run("fedtune", WITH_EXPERTS | {"retain": "none"}, tmp_path / "run")
        assert same(in_turn.weights, keeping_nothing.weights)

    def test_adapting_it_without_labels_is_refused_with_the_way_out(self, in_turn, tmp_path):
        with pytest.raises(UserError, match="adapt --labelled"):
            adapt(in_turn.folder, demo_folder() / "grainy", tmp_path / "adapted", {})

    def test_a_continued_run_ends_as_one_run_does(self, in_turn, tmp_path):
        first = short_run("fedtune", WITH_EXPERTS | {"domains": DOMAINS[:2]}, tmp_path / "first")
        continued = go_on(first, tmp_path / "second", domains=DOMAINS)
        assert same(in_turn.weights, continued.weights)


@pytest.mark.runs
@pytest.mark.parametrize(
    "settings",
    [{}, {"scenario": "cross-silo", "class-weight": "balanced", "site-heads": True}],
    ids=["in turn", "with site heads"],
)
def test_without_its_experts_it_is_fedridge(settings, tmp_path):
    settings = settings | {"domains": DOMAINS}
    tuned = short_run("fedtune", settings | {"blend": 0.0}, tmp_path / "tuned")
    folds = FOLDS if "class-weight" in settings else 1
    ridge = short_run("fedridge", settings | FILTERS | {"cv-folds": folds}, tmp_path / "ridge")
    for site in (None, "slanted") if "site-heads" in settings else (None,):
        torch.testing.assert_close(probabilities(tuned, site=site), probabilities(ridge, site=site), atol=1e-4, rtol=0)


@pytest.mark.runs
def test_under_masks_the_server_sees_no_clients_record_and_gets_the_same_model(tmp_path):
    settings = WITH_EXPERTS | {"scenario": "cross-silo", "rounds": 1, "blend": "auto"}
    plain = short_run("fedtune", settings, tmp_path / "plain")
    masked = short_run(
        "fedtune", settings | {"secure-aggregation": True}, tmp_path / "masked", intercept=(traffic := Traffic())
    )
    assert {record for _, _, sent in traffic for record in sent} == {MASKED}
    torch.testing.assert_close(probabilities(masked), probabilities(plain), atol=1e-3, rtol=0)


@pytest.mark.runs
def test_real_sites_with_their_default_policy_mask_every_stage(tmp_path):
    federation = Sites(demo_folder(), tmp_path, ONE_EACH).with_defaults()
    results = federation.run("fedtune", {"scenario": "cross-silo"}).results
    trained = [entry for entry in federation.sent("plain") if entry["stage"] in STAGES and entry["records"]]
    assert [entry["stage"] for entry in trained] == ["train", *STAGES]
    assert {record["kind"] for entry in trained for record in entry["records"]} == {MASKED}
    assert results["site_heads"] == list(ONE_EACH)
    assert results["last"] > 90


@pytest.mark.runs
def test_real_sites_unmasked_sums_pass_the_audit_in_turn(tmp_path):
    results = Sites(demo_folder(), tmp_path, TWO_AND_ONE).with_defaults().run("fedtune", {"domains": DOMAINS}).results
    assert results["dropped_replies"] == 0
    assert results["last"] > 90


@pytest.mark.runs
def test_a_later_domain_may_bring_a_class_and_lack_another(tmp_path):
    for domain, classes in {"plain": "012", "slanted": "123"}.items():
        for name in classes:
            shutil.copytree(demo_folder() / domain / name, tmp_path / "data" / domain / name)
    settings = {"data": str(tmp_path / "data"), "blend": 0.5}
    first = short_run("fedtune", settings | {"domains": "plain"}, tmp_path / "first")
    continued = go_on(first, tmp_path / "second", data=settings["data"], domains="plain,slanted")
    assert continued.weights["experts.0.knows"].tolist() == [True, True, True, False]
    assert continued.weights["experts.1.knows"].tolist() == [False, True, True, True]
    assert continued.results["last"] > 90
    unseen_by_its_expert = image_files(demo_folder() / "slanted" / "0")
    labels = [each.label for each in fedshift.load(continued.folder).predict(unseen_by_its_expert)]
    assert labels.count("0") > len(labels) / 2


def moved_by_a_patient(stage, change):
    """How far a patient with three copies of one image moves a stage's record, in units of its sensitivity.

    The patient comes first, so every other image changes its place. `change` makes the weights that the server sends.
    """
    server, client = halves("fedtune", {"epsilon": 1.0, "scenario": "cross-silo", "clip-norm": 0}, count=18)
    order = torch.cat([torch.zeros(2, dtype=torch.int64), torch.arange(18)])
    everyone = client.data.subset(order)
    everyone.shares = torch.tensor([1 / 3] * 3 + [1.0] * 17, dtype=torch.float64)
    everyone._deal = lambda folds: (order + (FOLDS - 1) * (stage == "check")) % folds
    torch.manual_seed(0)
    if stage != "upload":  # That gets no weights.
        client.model.load_state_dict(change(server.weights) | {"experts.0.knows": torch.ones(3, dtype=torch.bool)})
    client.received = {"check": client.model.head.state_dict() | {"class weights": torch.full((2, 3), 1e3)}}

    def sent(images):
        client.data = images
        (record,) = getattr(client, stage)().records.values()
        return torch.cat([tensor.flatten() for tensor in record.values()])

    (declared,) = returns_of(type(server), stage).values()
    return float((sent(everyone) - sent(everyone.subset(torch.arange(3, 20)))).norm()) / declared.sensitivity


@pytest.mark.parametrize("stage", STAGES)
def test_with_an_epsilon_a_patient_can_add_the_sensitivity_and_no_more(stage):
    assert 0.99 < moved_by_a_patient(stage, jittered) <= 1 + 1e-9


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("scale", [3, 1e4, float("nan")])
def test_no_weights_let_a_patient_add_more(stage, scale):
    assert moved_by_a_patient(stage, lambda weights: jittered(weights, scale)) <= 1 + 1e-9


def test_under_noise_an_expert_knows_only_the_classes_that_are_clearly_there():
    server, client = halves("fedtune", {"epsilon": 1.0, "scenario": "cross-silo"}, count=30)
    client.data.shares = torch.ones(30, dtype=torch.float64)
    client.data = client.data.subset((client.data.labels < 2).nonzero()[:, 0])
    play(server, client, "sum_learnt", noise=0.01)
    assert server.weights["experts.0.knows"].tolist() == [True, True, False]


@pytest.mark.runs
def test_with_an_epsilon_it_learns_domains_in_turn(tmp_path):
    settings = {"domains": DOMAINS[:2], "epsilon": 50.0, "backbone-width": 2, "clients": 2, "clients-per-round": 2}
    results = short_run("fedtune", settings | {"new-clients": 0}, tmp_path / "run").results
    assert results["privacy"]["epsilon"] == 50
    assert results["last"] > 50
