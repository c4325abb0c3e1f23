"""The noise, its sensitivity, and the site's ledger."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.errors import RunError, UserError
from fedshift.common.method import Images
from fedshift.common.privacy import noise
from fedshift.common.protocol.wire import pack
from fedshift.common.storage.tensor_files import load_groups
from fedshift.datasets.folders.class_folders import image_files
from fedshift.strategies.closed_form.fedridge import RidgeServer
from fedshift.strategies.closed_form.halves import UploadingClient
from fedshift.strategies.closed_form.network import RidgeNet, RidgeOptions
from fedshift.strategies.closed_form.noisy_sums import SENSITIVITY, for_release, from_release
from fedshift.strategies.closed_form.solver import Statistics
from tests.support.helpers import Traffic, configure, same, short_settings
from tests.support.inputs import lesions
from tests.support.sites import ONE_EACH

PRIVATE = {"backbone": "random-conv", "backbone-width": 4, "scenario": "cross-silo", "min-shard": 0, "epsilon": 1}
SHARED = PRIVATE | {"secure-aggregation": True}
(UPLOAD,) = RidgeServer.declared_stages


def settings_with(**values):
    return configure(method="fedridge", scenario="cross-silo", **values).settings


def flat(record):
    return torch.cat([record[name].flatten() for name in sorted(record)])


@pytest.mark.parametrize(("epsilon", "delta"), [(1, 1e-5), (0.3, 1e-7)])
def test_the_noise_has_the_size_for_which_another_accountant_gives_the_epsilon(epsilon, delta):
    deviation = noise.deviation(settings_with(epsilon=epsilon, delta=delta), UPLOAD, sharers=1)
    accountant = PLDAccountant()
    accountant.compose(GaussianDpEvent(deviation / SENSITIVITY))
    assert 0.995 * epsilon < accountant.get_epsilon(delta) <= epsilon
    drawn = noise.with_noise({"x": torch.full((20_000,), 5.0, dtype=torch.float64)}, deviation)["x"]
    assert float(drawn.std()) == pytest.approx(deviation, rel=0.03)
    assert abs(drawn.mean() - 5) < deviation / 25


def released(x, labels, groups, balanced):
    """What a client would add its noise to, for a backbone whose features are `x`."""
    settings = settings_with(epsilon=1, class_weight="balanced" if balanced else "none")
    setup = SimpleNamespace(settings=settings, options=RidgeOptions(gram_by_class=x.shape[1] % 2), classes="abc")
    trunk = torch.nn.Identity()
    trunk.width = x.shape[1]
    images = Images(lambda index, augmented: x[index], len(x), labels, shares=1 / groups.bincount()[groups].double())
    fixed = dict.fromkeys(("turn", "name", "device", "held", "received", "state"))
    client = UploadingClient(setup=setup, model=RidgeNet(trunk, setup), data=images, **fixed)
    return flat(client.upload().records["statistics"])


@given(st.integers(1, 12), st.integers(1, 9), st.sampled_from([1e-3, 1, 1e6]), st.booleans(), st.booleans())
def test_no_image_or_group_moves_the_sums_by_more_than_the_sensitivity(size, width, scale, alike, balanced):
    x, labels = scale * torch.randn(20 + size, width), torch.randint(3, (20 + size,))
    groups = torch.cat([torch.randint(8, (20,)), torch.full((size,), 8)])
    if alike:  # This is the worst case.
        x[20:], labels[20:] = x[20].clone(), 0
    move = (released(x, labels, groups, balanced) - released(x[:20], labels[:20], groups[:20], balanced)).norm()
    assert (0.999 if alike else 0) < move <= SENSITIVITY


@pytest.mark.parametrize("more", [{}, {"folds": 3}, {"validation": 0.3}])
def test_a_patient_more_or_less_changes_nobody_elses_part(tmp_path, more):
    """So neighbouring collections of files give neighbouring sums, through the split and all."""
    rows = lesions(tmp_path, 25).read_text().splitlines()

    def sums(lines):
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        site = SimulatedRuntime(
            configure(**short_settings("fedridge", PRIVATE | more | {"data": str(tmp_path / "labels.csv")}))
        )
        images = site.images(site.population["clinic"].train[0], labelled=True)
        fixed = dict.fromkeys(("turn", "name", "device", "held", "received", "state"))
        assert site.config.settings.privacy_unit == "group"
        return flat(
            UploadingClient(setup=site.setup, model=site.fresh_model(), data=images, **fixed)
            .upload()
            .records["statistics"]
        )

    whole = sums(rows)
    moves = [(whole - sums([row for row in rows if not row.endswith(f",L{lesion}")])).norm() for lesion in range(6)]
    assert 0.9 < max(moves) <= SENSITIVITY


@pytest.mark.runs
@pytest.mark.parametrize(("factor", "holds"), [(1, True), (0.1, False)])
def test_an_attacker_tells_neighbouring_sets_apart_only_if_the_noise_is_cut(factor, holds):
    """The best test between two sets must not beat (ε, δ). Its error rates get one-sided bounds of 99.99%."""
    x, labels, groups, trials = torch.randn(9, 2), torch.arange(9) % 3, torch.arange(9), 4000
    without, with_one = released(x[:8], labels[:8], groups[:8], False), released(x, labels, groups, False)
    deviation = factor * noise.deviation(settings_with(epsilon=1), UPLOAD, sharers=1)
    scores = [
        (noise.with_noise({"x": sums.repeat(trials, 1)}, deviation)["x"] - without) @ (with_one - without)
        for sums in (without, with_one)
    ]
    excesses = []
    for threshold in (0.5, deviation, 2 * deviation):
        false, true = (int((each > threshold).sum()) for each in scores)
        least_true = beta.ppf(1e-4, true, trials - true + 1)
        most_false = beta.ppf(1 - 1e-4, false + 1, trials - false)
        excesses.append(least_true - math.e * most_false - 1e-5)
    assert (max(excesses) <= 0) == holds


def test_without_noise_the_release_gives_the_statistics_back():
    statistics = Statistics.empty(5, 3)
    statistics.add(torch.nn.functional.normalize(torch.randn(40, 5).double()), torch.arange(40) % 3)
    again, _ = from_release(for_release(statistics.as_record()), noise=1e-9)
    torch.testing.assert_close(vars(again), vars(statistics))


def total_of(finished):
    return flat(load_groups(finished.folder / "checkpoint.safetensors")[0]["state/released"])


@pytest.mark.parametrize(("settings", "variance"), [(PRIVATE, 3), (SHARED, 3 / 2)])
def test_a_runs_sum_has_fresh_noise_of_the_stated_size(run, settings, variance):
    """Three sites add all of it each, or enough that any two of them have all of it."""
    first, second = (run("fedridge", settings | {"backbone-width": 12}) for _ in range(2))
    expected = math.sqrt(2 * variance) * 3.7306
    assert float((total_of(first) - total_of(second)).std()) == pytest.approx(expected, rel=0.05)
    privacy = first.results["privacy"]
    assert [privacy[key] for key in ("epsilon", "delta", "unit")] == [1, 1e-5, "image"]
    assert "Outside this guarantee" in privacy["statement"][-1]


def test_shards_are_by_lot_too_and_a_real_sites_lots_are_its_secret(tmp_path, sites):
    rows = lesions(tmp_path, 40).read_text().splitlines()

    def shards(lines):
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        given = {"data": str(tmp_path / "labels.csv"), "epsilon": 1}
        site = SimulatedRuntime(configure(**short_settings("fedridge", given)))
        return [set(site.corpus.domains["clinic"].groups[each.train[0]["clinic"]]) for each in site.population.values()]

    assert sum(len(more ^ fewer) for more, fewer in zip(shards(rows), shards(rows[:-15]), strict=True)) <= 5
    federation, reports = sites(ONE_EACH), []
    for number in range(4):
        federation.run("fedridge", PRIVATE | {"test-fraction": 0.5}, out=f"run-{number}")
        reports.append(json.loads((federation.folder / f"run-{number}/sites.json").read_text())["reports"])
        for salt in federation.folder.glob("*/privacy/salt.json") if number else ():
            salt.unlink()
    assert reports[0] == reports[1]
    assert not reports[1] == reports[2] == reports[3]


def test_a_group_that_may_be_in_every_task_gets_the_budget_once(tmp_path):
    costs = [
        noise.release_cost(configure(method="fedridge", epsilon=1, privacy_unit=unit).settings, UPLOAD)
        for unit in ("image", "group")
    ]
    assert costs[0] == pytest.approx(4 * costs[1])
    assert noise.epsilon_of(costs[0], 1e-5) == pytest.approx(1)


def test_what_cannot_be_private_is_refused_and_the_width_follows_the_budget(run):
    for method, more, reason in [("fedprox", {}, "closed-form"), ("fedridge", {"calibration": 0.2}, "exact counts")]:
        with pytest.raises(UserError, match=reason):
            configure(method=method, epsilon=1, **more)
    assert configure(method="fedridge", data="/x", backbone="dinov2-small", epsilon=1).options.expansion == 0
    adapted = run("fedridge-adapt", {"backbone": "random-conv", "epsilon": 8, "secure-aggregation": True}).results
    assert "all that the target tinted sends" in adapted["privacy"]["statement"][-1]


def test_a_retry_repeats_the_first_release_and_a_new_run_spends_the_budget(sites):
    federation, traffic = sites(ONE_EACH).with_keys(max_epsilon=1.6), Traffic()

    def lose_the_first(message, reply):
        traffic(message, reply)
        return None if message.metadata.message_type == "train" and len(traffic) == 1 else reply

    results = federation.run("fedridge", PRIVATE, intercept=lose_the_first).results
    first, again = (up["statistics"] for _, _, up in traffic.of(client=traffic[0][0]["client"]))
    assert same(first, again)
    assert (results["last"], results["evaluation"]) == (None, None)
    assert not [entry for entry in federation.sent("plain") if entry["stage"] in ("evaluate", "score")]
    federation.run("fedridge", PRIVATE, out="second")
    spent = [entry["budget"]["epsilon_spent"] for entry in federation.sent("tinted") if "budget" in entry]
    accountant = PLDAccountant()
    accountant.compose(GaussianDpEvent(3.7306), 2)
    assert (spent[0], spent[-1]) == pytest.approx((1, accountant.get_epsilon(1e-5)), abs=0.002)
    with pytest.raises(UserError, match=r"would pass its privacy budget: it has spent ε = 1\.4"):
        federation.run("fedridge", PRIVATE, out="third")
    with pytest.raises(UserError, match="requires an epsilon"):
        federation.run("fedridge", PRIVATE | {"epsilon": None}, out="third")


def test_a_ledger_counts_on_no_more_noise_than_its_policy_says(sites):
    federation = sites(ONE_EACH).with_keys(max_epsilon=1, secure_aggregation=True)
    with pytest.raises(UserError, match="counting on the noise of 1 site"):
        federation.run("fedridge", SHARED)
    for config in federation.configs.values():
        config["noise-sharers"] = 2
    federation.run("fedridge", SHARED, out="trusting")
    (release,) = json.loads((federation.folder / "plain/privacy/budget.json").read_text())["releases"].values()
    assert noise.epsilon_of(release["cost"], 1e-5) == pytest.approx(1)


def test_the_server_can_neither_choose_the_weights_nor_dissolve_the_groups(sites):
    federation = sites(ONE_EACH).with_keys(max_epsilon=10)

    def with_a_record(message):
        if message.metadata.message_type == "train":
            message.content["bait"] = pack({"x": torch.zeros(1)})

    with pytest.raises(RunError, match="must bring no weights"):
        federation.run("fedridge", PRIVATE, alter=with_a_record)
    for number, path in enumerate(image_files(federation.data["plain"])):
        (path.parent / f"w{number // 2}").mkdir(exist_ok=True)
        path.rename(path.parent / f"w{number // 2}" / path.name)
    federation.configs["plain"] |= {"group-by": "folder", "layout": "domain/class"}
    privacy = federation.run("fedridge", PRIVATE | {"group-by": "none"}, out="b").results["privacy"]
    assert privacy["unit"] == "group"
    assert "without groups in slanted, tinted" in privacy["statement"][1]
    with pytest.raises(UserError, match="plain: its budget is for its groups"):
        federation.run("fedridge", PRIVATE | {"privacy-unit": "image"}, out="c")


def test_no_guarantee_by_group_is_given_for_data_without_groups(run, sites):
    for start in (run, sites(ONE_EACH).run):
        with pytest.raises(UserError, match="the data has no groups"):
            start("fedridge", PRIVATE | {"privacy-unit": "group"})


def test_a_stored_release_enters_no_other_sum(sites):
    """Beside new noise from the others, its own noise would be all that protects it."""
    federation, traffic, names = sites(ONE_EACH).with_keys(), Traffic(), []

    def under_the_first_runs_name(message):
        config = message.content["config"]
        if "run-plan" in config:
            run_plan = json.loads(config["run-plan"])
            names.append(run_plan["run"])
            config["run-plan"] = json.dumps(run_plan | {"run": names[0]})

    for number, chosen in enumerate(["plain,tinted", "plain,slanted"]):
        settings = PRIVATE | {"sites": chosen}
        federation.run("fedridge", settings, f"run-{number}", alter=under_the_first_runs_name, intercept=traffic)
        for delivered in federation.folder.glob("*/runs/*/model.safetensors"):  # A server need not deliver any.
            delivered.unlink()
    first, second = (up["statistics"] for _, _, up in traffic.of(client="plain"))
    assert len(set(names)) == 2
    assert not same(first, second)
    assert len(json.loads((federation.folder / "plain/privacy/budget.json").read_text())["releases"]) == 2
