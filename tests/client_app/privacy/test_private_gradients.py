"""Gradient training with an epsilon: what a run states, and what a site holds the server to."""

import hashlib
import json
import math
from dataclasses import replace

import pytest
import torch
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from scipy.stats import beta
from torch import nn

from fedshift.client_app.privacy import releases
from fedshift.client_app.privacy.ledgers import Budget
from fedshift.client_app.privacy.policy import Policy
from fedshift.client_app.privacy.releases import Occasion, Releases
from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.config.stored import load_config
from fedshift.common.errors import RefusalError, RunError, UserError
from fedshift.common.method import Images, Setup, clipped_gradients
from fedshift.common.privacy import noise
from fedshift.common.privacy.rules import check_privacy
from fedshift.common.protocol.records import SUMMARY
from fedshift.common.protocol.site_messages import Heartbeat
from fedshift.common.protocol.wire import pack, unpack
from fedshift.common.storage.tensor_files import load_tensors
from fedshift.model.predict import Predictor
from fedshift.strategies import FedAvg, find_method, method_references
from fedshift.strategies.cross_silo.private_fedavg import GradientServer, PrivateFedAvg
from tests.support.helpers import Traffic, configure, go_on, jittered, raising_in_round, same, short_settings
from tests.support.inputs import lesions
from tests.support.sites import ONE_EACH, TWO_AND_ONE

PRIVATE = {"backbone": "random-conv", "backbone-width": 2, "rounds": 3, "epsilon": 1}
SHARED = PRIVATE | {"secure-aggregation": True}
SITE_HEADS = {"scenario": "cross-silo", "site-heads": True}
(TRAIN,) = GradientServer.declared_stages


def flat(record):
    return torch.cat([record[name].flatten() for name in sorted(record)])


def ledger(federation, site):
    return Budget.read(federation.folder / site / "privacy")


def is_training(message):
    return message.metadata.message_type == "train"


def epsilon_by_another_accountant(deviations):
    accountant = PLDAccountant()
    for deviation in deviations:
        accountant.compose(GaussianDpEvent(deviation))
    return accountant.get_epsilon(1e-5)


@pytest.fixture
def draws(monkeypatch):
    """For each release: the standard deviation that was asked for, and the noise that was added."""
    found = []

    def with_noise(record, deviation):
        noisy = noise.with_noise(record, deviation)
        found.append((deviation, flat(noisy) - flat(record)))
        return noisy

    monkeypatch.setattr(releases, "with_noise", with_noise)
    return found


@pytest.mark.parametrize("scenario", [{}, {"scenario": "incremental", "domains": "plain,tinted", "retain": "all"}])
def test_the_stated_epsilon_is_that_of_the_noise_of_all_the_rounds(sites, draws, scenario):
    """In the incremental run, the first domain's images are in the rounds of both tasks."""
    federation = sites({"a": ["plain", "tinted"]}).with_keys(max_epsilon=1)
    stated = federation.run("fedavg", PRIVATE | scenario | {"backbone-width": 16}).results["privacy"]["epsilon"]
    assert len(draws) == (6 if scenario else 3)
    assert 0.995 * stated < epsilon_by_another_accountant(deviation for deviation, _ in draws) <= stated
    assert noise.epsilon_of(ledger(federation, "a").cost(), 1e-5) == pytest.approx(stated)
    standardised = torch.cat([added / deviation for deviation, added in draws])
    assert float(standardised.std()) == pytest.approx(1, abs=0.1)


def test_the_stated_epsilon_is_that_of_the_noise_of_all_the_stages(sites, draws):
    federation = sites({"a": ["plain"]}).with_keys(max_epsilon=1)
    federation.run("fedtune", {"epsilon": 1, "rounds": 2, "backbone-width": 1, "scenario": "cross-silo"})
    assert len(draws) == 5
    assert 0.995 < epsilon_by_another_accountant(deviation for deviation, _ in draws) <= 1
    assert noise.epsilon_of(ledger(federation, "a").cost(), 1e-5) == pytest.approx(1)


def test_whether_a_sites_head_can_be_fitted_stays_at_the_site(sites):
    """Sums that no images could give make the fit fail, or not, depending on the site's exact ones."""
    federation, replies = sites(TWO_AND_ONE).with_keys(max_epsilon=1), []

    def with_impossible_sums(message):
        if message.metadata.message_type == "evaluate.heads":
            summary = unpack(message.content[SUMMARY])
            message.content[SUMMARY] = pack(summary | {"gram": -1e3 * summary["gram"].abs()})

    def note(message, reply):
        replies.extend([reply] if message.metadata.message_type == "evaluate.heads" else [])
        return reply

    federation.run("fedridge", PRIVATE | SITE_HEADS, alter=with_impossible_sums, intercept=note)
    assert [reply.has_error() for reply in replies] == [False, False]
    heads = [load_tensors(file)[0] for file in federation.folder.rglob("heads/*.safetensors")]
    assert [float(head["lean"]) for head in heads] == [1, 1]


def test_without_the_cache_no_image_changes_anothers_features(tmp_path):
    settings = PRIVATE | {"data": str(lesions(tmp_path, 14)), "cache-frozen": False, "backbone-width": 32}
    site = SimulatedRuntime(configure(**short_settings("fedavg", settings)))
    images = site.images(site.population["clinic"].train[0], labelled=True)
    first = [next(images.in_order(size)).x[0] for size in range(1, len(images))]
    assert all(features.equal(first[0]) for features in first)


@pytest.mark.parametrize(("settings", "sharers"), [(PRIVATE, 1), (SHARED, 2)])
def test_the_server_is_told_the_noise_in_each_total(run, draws, monkeypatch, settings, sharers):
    told, finish_stage = [], GradientServer.finish_stage

    def noting_the_noise(server, replies):
        told.append(replies.noise)
        return finish_stage(server, replies)

    monkeypatch.setattr(GradientServer, "finish_stage", noting_the_noise)
    run("fedavg", settings)
    (deviation,) = {deviation for deviation, _ in draws}
    assert told == pytest.approx([math.sqrt(3) * deviation] * 3)
    assert epsilon_by_another_accountant([math.sqrt(sharers) * deviation] * 3) == pytest.approx(1, abs=0.005)


@pytest.mark.runs
@pytest.mark.parametrize(("factor", "holds"), [(1, True), (0.1, False)])
def test_neighbouring_sets_are_told_apart_only_if_the_noise_is_cut(tmp_path, monkeypatch, factor, holds):
    """The best test on all the rounds must not beat (ε, δ). Its error rates get one-sided bounds of 99.99%."""
    monkeypatch.setattr(releases, "with_noise", lambda record, deviation: noise.with_noise(record, factor * deviation))
    config, trials = configure(method="fedavg", epsilon=1, rounds=2, clip_norm=0), 2000
    setup, x = Setup(config.settings, config.options, ("a", "b")), torch.randn(9, 1)
    scores, gap = torch.zeros(2, trials), 0
    for number in (1, 2):
        network, sums = nn.Linear(1, 2), []
        for count in (8, 9):
            images = Images(
                lambda index, _: x[index], count, torch.arange(count) % 2, shares=torch.ones(count).double()
            )
            sums.append(flat(clipped_gradients(network, images, setup, {})))
        gap += float((sums[1] - sums[0]).square().sum())
        for side, exact in enumerate(sums):
            site, occasion = Releases(tmp_path / str(side), Policy(), "run"), Occasion(TRAIN, 0, number, ["a"])
            noisy = site.release({"trials": exact.repeat(trials, 1)}, occasion, config.settings, sharers=1)["trials"]
            scores[side] += (noisy - sums[0]) @ (sums[1] - sums[0])
    spread, excesses = float(scores[0].std()), []
    for threshold in (gap / 2, spread, 2 * spread):
        false, true = (scores > threshold).sum(1).tolist()
        least_true = beta.ppf(1e-4, true, trials - true + 1)
        most_false = beta.ppf(1 - 1e-4, false + 1, trials - false)
        excesses.append(least_true - math.e * most_false - 1e-5)
    assert (max(excesses) <= 0) == holds


def test_a_patient_more_or_less_changes_nobody_elses_gradient_or_fold(tmp_path):
    rows = lesions(tmp_path, 14).read_text().splitlines()

    def of_the_site(lines):
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        settings = PRIVATE | {"data": str(tmp_path / "labels.csv"), "clip-norm": 0}
        site = SimulatedRuntime(configure(**short_settings("fedavg", settings)))
        trained = site.population["clinic"].train[0]
        images = site.images(trained, labelled=True)
        groups = site.corpus.domains["clinic"].group_of(trained["clinic"])
        assert images.folds(5).tolist() == (groups % 5).tolist()
        return flat(clipped_gradients(site.fresh_model(), images, site.setup, {}))

    whole = of_the_site(rows)
    moves = [(whole - of_the_site([row for row in rows if not row.endswith(f",L{n}")])).norm() for n in range(4)]
    assert 0.9 < max(moves) <= 1 + 1e-9


def test_only_noisy_sums_leave_a_site_with_a_budget(sites):
    federation = sites(ONE_EACH).with_keys(max_epsilon=1)
    finished = federation.run("fedavg", PRIVATE)
    trained = [entry for entry in federation.sent("plain") if entry["stage"] == "train"]
    assert [[record["kind"] for record in entry["records"]] for entry in trained] == [["gradients"]] * 3
    assert trained[0]["values"].keys() == {"examples", "client", "device", "stored"}
    assert trained[0]["values"]["examples"] == 1000
    assert [row["stages"][0]["loss"] for row in finished.metrics] == [None] * 3


@pytest.mark.parametrize(("policy", "told"), [({}, 123), ({"max-epsilon": 1}, 0)])
def test_a_site_with_a_budget_counts_no_images_in_its_heartbeat(tmp_path, policy, told):
    node = SiteConfig.model_validate({"site": "a", "data": tmp_path, "state": tmp_path} | policy)
    assert node.as_told(Heartbeat.of("a").model_copy(update={"images": 123})).images == told


def test_a_retry_repeats_the_release_whatever_weights_come_with_it(sites):
    federation, traffic = sites({"a": ["plain"]}).with_keys(max_epsilon=1), Traffic()

    def with_other_weights(message):
        if is_training(message):
            message.content["weights"] = pack(jittered(unpack(message.content["weights"])))

    def lose_the_first(message, reply):
        traffic(message, reply)
        return None if is_training(message) and len(traffic) == 1 else reply

    federation.run("fedavg", PRIVATE, alter=with_other_weights, intercept=lose_the_first)
    (_, down, up), (_, down_again, up_again) = traffic.of(round=1)
    assert not same(down["weights"], down_again["weights"])
    assert same(up["gradients"], up_again["gradients"])
    assert len(ledger(federation, "a").releases) == 3


def test_a_resumed_run_spends_nothing_twice_and_gives_the_same_model(sites):
    """The second run has the first one's releases, but stops after its first round and takes up its checkpoint."""
    federation = sites(TWO_AND_ONE).with_keys(max_epsilon=1)
    with pytest.raises(KeyboardInterrupt):
        federation.run("fedavg", PRIVATE, intercept=raising_in_round(2, KeyboardInterrupt))
    early = {path: path.read_bytes() for path in (federation.folder / "run").iterdir() if path.is_file()}
    whole = federation.run("fedavg", PRIVATE, resume=True).weights
    for path in federation.folder.rglob("model.safetensors"):
        path.unlink()
    for path, content in early.items():
        path.write_bytes(content)
    assert same(whole, federation.run("fedavg", PRIVATE, resume=True).weights)
    assert len(ledger(federation, "a").releases) == 3


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"round": 4}, "covers 3 round.s., and no round 4"),
        ({"round": 0}, "no round 0"),
        ({"task": -1}, "does not cover a task -1"),
        ({"task": 1}, "does not cover a task 1"),
        ({"audience": "arrivals"}, "is for 'sampled'"),
    ],
)
def test_a_release_that_the_epsilon_does_not_cover_is_refused(sites, changes, reason):
    federation = sites({"a": ["plain"]})

    def asking_for_more(message):
        if is_training(message):
            message.content["config"].update(changes)

    with pytest.raises(RunError, match=reason):
        federation.run("fedavg", PRIVATE, alter=asking_for_more)
    assert not ledger(federation, "a").releases


def test_a_stage_that_happens_once_has_one_release_in_whichever_round(tmp_path):
    site, settings = Releases(tmp_path, Policy(), "run"), configure(method="fedavg", epsilon=1).settings
    check, upload = (replace(TRAIN, name=name, every_round=False, budget=0.25) for name in ("check", "upload"))

    def release(stage, number, sharers=1):
        return site.release({"x": torch.zeros(3)}, Occasion(stage, 0, number, ["a"]), settings, sharers)

    assert same(release(check, 1), release(check, 2))
    assert not same(release(check, 1), release(upload, 1))
    assert Budget.read(tmp_path).cost() == pytest.approx(0.5 / noise.multiplier(1, 1e-5) ** 2)
    with pytest.raises(RefusalError, match="has released this sum already"):
        release(check, 1, sharers=2)


def test_a_closed_form_release_is_where_a_stored_run_looks_for_it(tmp_path):
    config = configure(method="fedridge", epsilon=1, privacy_unit="group")
    (upload,) = config.method.server.declared_stages
    Releases(tmp_path, Policy(), "run").release(
        {"x": torch.zeros(1)}, Occasion(upload, 2, 1, ["b"]), config.settings, 3
    )
    deviation = 1.001 * 1.001 / math.sqrt(1 / noise.multiplier(1, 1e-5) ** 2 / 4 * 3)
    about = json.dumps(["run", config.settings.domains, [2, "arrivals"], ["b"], 3, deviation])
    assert [path.stem for path in tmp_path.glob("releases/*")] == [hashlib.sha256(about.encode()).hexdigest()[:32]]


@pytest.mark.parametrize("scenario", [{}, {"scenario": "incremental", "domains": "plain,slanted,tinted"}])
def test_a_run_that_would_not_fit_is_refused_before_any_site_spends(sites, scenario):
    """Its first rounds would fit."""
    federation = sites(ONE_EACH).with_keys()
    federation.configs["plain"]["max-epsilon"] = 0.9
    with pytest.raises(UserError, match="plain: this run would pass its privacy budget"):
        federation.run("fedavg", PRIVATE | scenario | {"retain": "all"} if scenario else PRIVATE)
    assert not any(ledger(federation, name).releases for name in ONE_EACH)


def test_shared_noise_that_would_not_fit_is_refused_before_any_site_spends(sites):
    """Of four sites, three share the noise. Until the sum begins, a site knows only that two must."""
    federation = sites(ONE_EACH | {"more": ["plain"]}).with_keys(
        max_epsilon=1, secure_aggregation=True, noise_sharers=2
    )
    with pytest.raises(RunError, match="would pass its privacy budget"):
        federation.run("fedavg", SHARED)
    assert not any(ledger(federation, name).releases for name in federation.configs)


def test_a_release_with_a_share_of_the_noise_enters_no_sum_over_other_sites(sites):
    """The server asks for the first round again under another number, with other weights and without one site."""
    federation = sites(ONE_EACH).with_keys()

    def as_the_first_round(message):
        config = message.content["config"]
        if config.get("round") == 2:
            config["round"] = 1

    def without_tinted(message, reply):
        config = message.content["config"]
        return None if config.get("server-round") == 2 and config["client"] == "tinted" else reply

    with pytest.raises(RunError, match="has answered the same question in a sum over plain, slanted, tinted"):
        federation.run("fedavg", SHARED, alter=as_the_first_round, intercept=without_tinted)
    federation.run("fedavg", SHARED, out="honest", intercept=without_tinted)


@pytest.mark.parametrize("backbone", ["adapters", "blocks", "resnet"])
def test_blocks_and_adapters_train_and_batch_statistics_do_not(run, tiny_vit, digits, backbone):
    settings = {
        "adapters": tiny_vit | {"trainable-blocks": 1, "lora-rank": 1},
        "blocks": tiny_vit | {"trainable-blocks": 1},
        "resnet": {"trainable-blocks": "all", "backbone-width": 2},
    }
    traffic = Traffic()
    finished = run("fedavg", settings[backbone] | {"epsilon": 8, "domains": "plain"}, intercept=traffic)
    first, second = (down["weights"] for _, down, _ in traffic)
    changed = {name for name in first if not first[name].equal(second[name])}
    assert changed == traffic[0][2]["gradients"].keys() - {"class counts"}
    assert any(name.startswith("trunk.blocks") for name in changed)
    assert not any("running" in name for name in changed)
    assert Predictor(finished.folder).probabilities(sorted(digits.glob("plain/0/*"))).isfinite().all()


def test_with_little_noise_it_learns_and_can_go_on_with_a_new_domain(run, tmp_path):
    settings = PRIVATE | {"epsilon": 1000, "backbone-width": 8, "rounds": 10, "domains": "plain,tinted"}
    first = run("fedavg", settings | {"data": None, "dataset": "demo", "classes": "0,1,2,3"})
    assert first.results["last"] > 60
    later = go_on(first, tmp_path / "later", domains="slanted", rounds=2, engine="inline")
    assert later.results["privacy"]["epsilon"] == 1000


def test_the_variant_runs_only_with_an_epsilon_and_a_stored_run_has_it_too():
    config = configure(method="fedavg", epsilon=1)
    assert config.method is PrivateFedAvg
    assert load_config(config.as_table(), find_method).method is PrivateFedAvg
    assert configure(method="fedavg").method is FedAvg


def test_adapters_keep_the_small_rate_that_noise_calls_for(tiny_vit):
    scales = [configure(method="fedavg", lora_rank=1, **tiny_vit, **more) for more in ({}, {"epsilon": 1})]
    assert [config.settings.backbone_lr_scale for config in scales] == [1, 0.01]


class Variant(FedAvg):
    """It might have a loss of its own."""


class Misnamed(FedAvg):
    private = PrivateFedAvg


WITHOUT_A_BOUND = [name for name in method_references() if not (find_method(name).private or "ridge" in name)]


@pytest.mark.parametrize("method", [*WITHOUT_A_BOUND, f"{__name__}:Variant"])
def test_every_other_gradient_method_is_refused_with_what_does_work(method):
    with pytest.raises(UserError, match=r"cannot run with an epsilon.*federated averaging and the closed-form"):
        configure(method=method, epsilon=1, allow_per_image=True)


def test_a_variant_must_have_its_methods_name():
    with pytest.raises(UserError, match="must have that name too"):
        configure(method=f"{__name__}:Misnamed", epsilon=1)


def test_stages_cannot_spend_more_than_the_budget():
    class GreedyServer(GradientServer):
        declared_stages = (replace(TRAIN, budget=0.6), replace(TRAIN, name="again", budget=0.6))

    class Greedy(PrivateFedAvg):
        server = GreedyServer

    with pytest.raises(UserError, match=r"must add up to at most 1, not 1\.2"):
        check_privacy(configure(method="fedavg", epsilon=1).settings, Greedy)
