"""Masked sums: what they give, what the server sees, and what a server that cheats is refused."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedshift.client_app.privacy.outgoing_filter import OutgoingFilter
from fedshift.common.errors import RunError, UserError
from fedshift.common.privacy import codec, primitives
from fedshift.common.privacy.protocol import KEY, MASKED, STEPS, Answer, Call
from fedshift.common.protocol.wire import pack, unpack, unpack_all
from fedshift.server_app.aggregation import masking_plan
from fedshift.server_app.messaging import collect
from tests.support.helpers import ROOT, Traffic, same
from tests.support.sites import ONE_EACH

MASKS = {"secure-aggregation": True}
RIDGE = {"backbone": "random-conv", "min-shard": 0}
SOME = {"quorum": 0.5}  # Chosen by the user, it lets a closed-form run do without a site.
SILOS = RIDGE | {"scenario": "cross-silo"}


def call_in(message):
    config = message.content["config"]
    return Call.model_validate_json(config[KEY]) if KEY in config else None


def at(step, client, stage="upload"):
    def matches(message):
        config, call = message.content["config"], call_in(message)
        return bool(call) and (call.step, config["client"], config["stage"]) == (step, client, stage)

    return matches


def losing(matches):
    return lambda message, reply: None if matches(message) else reply


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=5), st.integers(1, 1000))
def test_the_codec_adds_within_its_rounding(values, share):
    records = [{"r": {"x": torch.tensor([value]), "n": torch.tensor(-3)}} for value in values]
    total = np.sum([codec.encode(record, {"r": share}, len(values)) for record in records], axis=0)
    sums = codec.decode(total, records[0])["r"]
    assert codec.is_intact(total)
    assert sums["n"] == -3 * share * len(values)
    assert float(sums["x"]) == pytest.approx(share * sum(values), abs=len(values) * 2**-29, rel=1e-14)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e10])
def test_a_value_that_could_overflow_is_refused(value):
    with pytest.raises(codec.OutOfRangeError):
        codec.encode({"r": {"x": torch.tensor([1.0, value])}}, {}, clients=3)


@pytest.mark.parametrize(("method", "settings"), [("fedridge", RIDGE), ("fedridge", SILOS), ("fedridge-adapt", RIDGE)])
def test_the_closed_form_head_is_the_plain_one(run, method, settings):
    masked, plain = run(method, settings | MASKS), run(method, settings)
    assert same(plain.weights, masked.weights)
    assert masked.results["evaluation"]["overall"] == plain.results["evaluation"]["overall"]
    assert masked.results.get("avg") == plain.results.get("avg")
    assert masked.results["privacy"]["secure_aggregation"]


@pytest.mark.parametrize("method", ["fedavg", "fedbn", "fedewc", "source-only", f"{ROOT}/examples/fedprox.py:FedProx"])
def test_a_mean_agrees_within_the_stated_rounding(run, method):
    settings = {"rounds": 1} | ({"domains": "plain"} if method == "fedewc" or ":" in method else {})
    masked, plain = run(method, settings | MASKS), run(method, settings)
    floats = [{name: t for name, t in each.weights.items() if t.is_floating_point()} for each in (masked, plain)]
    torch.testing.assert_close(*floats, atol=2e-9, rtol=2**-23)
    assert masked.metrics[0]["stages"][0]["loss"] == pytest.approx(plain.metrics[0]["stages"][0]["loss"])


def test_nothing_that_the_server_receives_holds_a_sites_update(sites):
    federation, received = sites(ONE_EACH).with_keys(), []
    federation.run("fedavg", {"rounds": 1}, out="unmasked", intercept=(plain := Traffic()))

    def record(message, reply):
        small = {
            name: dict(each) for name, each in {**reply.content.metric_records, **reply.content.config_records}.items()
        }
        received.append((message.content["config"].get("stage"), unpack_all(reply.content), small))
        return reply

    for name in ("first", "again"):
        results = federation.run("fedavg", MASKS | {"rounds": 1}, out=name, intercept=record).results
    assert {name for _, records, _ in received for name in records} == {MASKED}
    assert {key for *_, small in received for key in small.get("metrics", {})} == {"examples"}
    assert results["evaluation"]["per_domain"] == {}
    assert "per_site" not in results["evaluation"]
    vectors = [records[MASKED]["vector"].numpy() for stage, records, _ in received if records and stage == "train"]
    assert len({vector[:4].tobytes() for vector in vectors}) == 6  # The seed is the same, and the masks are not.
    for vector, (_, _, update) in zip(vectors, plain, strict=False):
        own = codec.encode(update, {"weights": 19}, 3).view(np.int64)[:-1]
        assert abs(np.corrcoef(vector[3:-1].astype(float), own.astype(float))[0, 1]) < 0.05
        assert np.unpackbits(vector.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.005)
    assert np.unpackbits(sum(vectors[:3]).view(np.uint8)).mean() == pytest.approx(0.5, abs=0.005)
    sent = [record for entry in federation.sent("plain")[-12:] for record in entry.get("records", [])]
    assert sent
    assert all(record["masked"] for record in sent)
    assert not list(federation.folder.rglob("attempt-*"))


def test_a_method_that_needs_each_clients_own_record_needs_consent(run, sites):
    for method, reason in [
        ("reffil", "own 'lpg'"),
        ("fdac", "own 'weights'"),
        ("tests.support.methods:Prior", "overrides `aggregate`"),
    ]:
        with pytest.raises(UserError, match=reason):
            run(method, MASKS)
    federation, settings = sites(ONE_EACH).with_keys(), MASKS | {"scenario": "cross-silo", "clear": "lpg,scores"}
    with pytest.raises(UserError, match="does not list 'lpg'"):
        federation.run("reffil", settings)
    for config in federation.configs.values():
        config["clear"] = "lpg,scores"
    finished = federation.run("reffil", settings, intercept=(traffic := Traffic()))
    assert {frozenset(up) for _, _, up in traffic} == {frozenset({MASKED, "lpg"})}
    assert list(finished.results["evaluation"]["per_site"]) == list(ONE_EACH)


@pytest.mark.parametrize("step", [step for step in STEPS if step != "confirm"])
def test_a_site_that_drops_out_costs_neither_the_run_nor_its_secrecy(sites, step):
    federation, revealed = sites(ONE_EACH).with_keys(), []

    def intercept(message, reply):
        if at("unmask", "plain")(message):
            revealed.append(Answer.model_validate_json(reply.content["config"][KEY]).shares)
        return losing(at(step, "slanted"))(message, reply)

    finished = federation.run("fedridge", SILOS | MASKS | SOME, intercept=intercept)
    counted = "plain,slanted,tinted" if step == "unmask" else "plain,tinted"
    assert same(federation.run("fedridge", SILOS | {"sites": counted}, out="plain-run").weights, finished.weights)
    assert len(revealed) == 1
    assert all(len(share) == primitives.SEED_BYTES for share in revealed[0].values())


def test_a_late_input_stays_under_its_own_mask(sites, monkeypatch):
    """The server has declared the site dead, and so knows its pair masks."""
    federation, late, pair_masks, add = sites(ONE_EACH).with_keys(), [], [], primitives.add_pair_mask

    def intercept(message, reply):
        if at("input", "slanted")(message):
            late.append(unpack(reply.content[MASKED])["vector"].numpy().view(np.uint64))
            return None
        if at("unmask", "tinted")(message):
            monkeypatch.setattr(primitives, "add_pair_mask", lambda *more: pair_masks.append(more[1:]) or add(*more))
        return reply

    federation.run("fedridge", SILOS | MASKS | SOME, intercept=intercept)
    for seed, key, model, sign in pair_masks[:2]:
        add(late[-1], seed, key, model, -sign)
    assert not codec.is_intact(late[-1])
    assert np.unpackbits(late[-1].view(np.uint8)).mean() == pytest.approx(0.5, abs=0.02)


def test_a_sum_over_one_site_is_refused_by_the_server_and_by_the_site(sites, monkeypatch):
    federation = sites(ONE_EACH).with_keys()
    in_turn = RIDGE | MASKS | {"scenario": "incremental"}
    with pytest.raises(UserError, match="use --scenario cross-silo"):
        federation.run("fedridge", in_turn)
    monkeypatch.setattr(masking_plan, "_is_masked", lambda *_: True)
    monkeypatch.setattr(collect._Attempt, "_require", lambda *_: None)
    monkeypatch.setattr(collect._Attempt, "_step", _pressing_on(collect._Attempt._step))
    with pytest.raises(RunError, match="no majority of 1 sites"):
        federation.run("fedridge", in_turn)
    assert not any(entry.get("records") for entry in federation.sent("plain"))


def _pressing_on(step):
    def regardless(attempt, clients, call, is_whole):
        threshold, attempt.threshold = attempt.threshold, 1
        try:
            return step(attempt, clients, call, is_whole)
        finally:
            attempt.threshold = threshold

    return regardless


class PowerCut(BaseException):
    pass


def cut_after_unmasking(message, reply):
    if at("unmask", "tinted")(message):
        raise PowerCut
    return reply


def test_a_resume_repeats_a_sum_only_over_the_same_sites(sites, monkeypatch):
    federation, settings = sites(ONE_EACH).with_keys(), SILOS | MASKS
    with pytest.raises(PowerCut):
        federation.run("fedridge", settings, intercept=cut_after_unmasking)
    absent = losing(at("keys", "slanted"))
    with pytest.raises(RunError, match="no other group may repeat it"):
        federation.run("fedridge", settings, resume=True, intercept=absent)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="another group would expose a site"):
        patch.setattr(collect._Attempt, "_require", _unless_empty)
        federation.run("fedridge", settings, resume=True, intercept=absent)
    assert same(
        federation.run("fedridge", SILOS, out="plain-run").weights,
        federation.run("fedridge", settings, resume=True).weights,
    )


def _unless_empty(attempt, stayed, began):
    if not stayed:
        raise collect._TooFewError


def test_a_site_that_missed_a_sum_stays_out_of_its_repeat(sites):
    federation = sites(ONE_EACH).with_keys()
    with pytest.raises(PowerCut):
        federation.run(
            "fedridge",
            SILOS | MASKS | SOME,
            intercept=lambda m, r: losing(at("input", "slanted"))(m, cut_after_unmasking(m, r)),
        )
    assert federation.run("fedridge", SILOS | MASKS | SOME, resume=True).metrics[0]["stages"][0]["clients"] == [
        "plain",
        "tinted",
    ]


def test_another_run_without_one_site_needs_that_sites_consent(sites):
    federation, settings = sites(ONE_EACH).with_keys(secure_aggregation=True), SILOS | MASKS
    federation.run("fedridge", settings | {"sites": "plain,tinted"})
    with pytest.raises(RunError, match="with or without slanted would expose"):
        federation.run("fedridge", settings | {"class-weight": "balanced", "seed": 5}, out="more")
    federation.configs["slanted"]["clear"] = "statistics"
    assert federation.run("fedridge", settings, out="consented").metrics[0]["stages"][0]["clients"] == list(ONE_EACH)


def test_the_server_cannot_swap_in_a_key_of_its_own(sites, monkeypatch):
    federation, collect_keys = sites(ONE_EACH).with_keys(), collect._Attempt._collect_keys

    def swapped(attempt):
        keys = collect_keys(attempt)
        keys["slanted"].seal = primitives.public_key(b"the server's seed")
        return keys

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match="from slanted does not bear that site's signature"),
    ):
        patch.setattr(collect._Attempt, "_collect_keys", swapped)
        federation.run("fedridge", SILOS | MASKS)
    for name in ("plain", "tinted"):
        federation.keyring(name).learn({})
    with pytest.raises(RunError, match="does not know the key of"):
        federation.run("fedridge", SILOS | MASKS, out="other")


def test_a_site_takes_no_step_twice_and_needs_a_majority_behind_the_list(sites, monkeypatch):
    federation, inputs = sites(ONE_EACH).with_keys(), collect._Attempt._collect_inputs
    with monkeypatch.context() as patch, pytest.raises(RunError, match="'input' of a masked sum is out of turn"):
        patch.setattr(collect._Attempt, "_collect_inputs", lambda *more: inputs(*more) and inputs(*more))
        federation.run("fedridge", SILOS | MASKS)

    def two_lists(message):
        if at("confirm", "tinted")(message):
            call = call_in(message).model_copy(update={"survivors": list(ONE_EACH)})
            message.content["config"][KEY] = call.model_dump_json()

    with pytest.raises(RunError, match="does not bear that site's signature"):
        federation.run(
            "fedridge", SILOS | MASKS | SOME, out="other", alter=two_lists, intercept=losing(at("input", "slanted"))
        )


@pytest.mark.parametrize(("step", "reason"), [("shares", "none has confirmed"), ("input", "out of turn")])
def test_after_a_drop_out_no_site_unmasks_without_signatures(sites, monkeypatch, step, reason):
    take_step = collect._Attempt._step

    def without_signatures(attempt, clients, call, is_whole):
        if (call.step, step) == ("confirm", "shares"):
            return dict.fromkeys(clients, Answer())
        return take_step(attempt, clients, call.model_copy(update={"signatures": {}}), is_whole)

    monkeypatch.setattr(collect._Attempt, "_step", without_signatures)
    with pytest.raises(RunError, match=reason):
        sites(ONE_EACH).with_keys().run("fedridge", SILOS | MASKS | SOME, intercept=losing(at(step, "slanted")))


def test_sites_that_were_sent_different_models_cannot_be_summed(sites):
    def single_out(message):
        if at("input", "tinted", "train")(message):
            message.content["weights"] = pack({name: 0 * t for name, t in unpack(message.content["weights"]).items()})

    with pytest.raises(RunError, match="does not add up"):
        sites(ONE_EACH).with_keys().run("fedavg", MASKS, alter=single_out)


def test_a_site_does_not_answer_in_the_clear_when_the_server_skips_the_protocol(sites, monkeypatch):
    monkeypatch.setattr(masking_plan, "_is_masked", lambda *_: False)
    federation = sites(ONE_EACH).with_keys(secure_aggregation=True)
    with pytest.raises(RunError, match="does not follow the run's setting"):
        federation.run("fedavg", MASKS)
    assert "weights" not in json.dumps(federation.sent("plain"))


def test_a_garbled_vector_is_detected_in_the_total(run):
    def garble(message, reply):
        if at("input", "plain")(message):
            vector = unpack(reply.content[MASKED])["vector"]
            vector[7] += 1
            reply.content[MASKED] = pack({"vector": vector})
        return reply

    with pytest.raises(RunError, match="does not add up"):
        run("fedridge", SILOS | MASKS, intercept=garble)


def test_a_site_that_leaves_between_two_scorings_is_not_exposed_by_their_difference(sites):
    results = sites(ONE_EACH).with_keys().run("fedavg", MASKS, intercept=losing(at("keys", "plain", "score"))).results
    assert results["evaluation"] is None
    assert results["last"] is not None
    assert "no counts to score" in results["warnings"][-1]


def test_a_site_that_is_away_for_a_moment_is_still_in_a_closed_form_sum(sites):
    absences = [at("shares", "slanted")]
    once = lambda message, reply: None if absences and absences[0](message) and absences.pop() else reply  # noqa: E731
    finished = sites(ONE_EACH).with_keys().run("fedridge", SILOS | MASKS, intercept=once)
    assert not absences
    assert finished.metrics[0]["stages"][0]["clients"] == list(ONE_EACH)


def without_the_charter(config):
    del config["run-plan"]


def with_other_classes(config):
    if config["client"] == "tinted":
        run_plan = json.loads(config["run-plan"])
        config["run-plan"] = json.dumps(run_plan | {"classes": run_plan["classes"][::-1]})


def with_another_rate(config):
    config["settings"] = json.dumps(json.loads(config["settings"]) | {"lr": 1e-30})


def with_another_audience(config):
    if KEY in config and json.loads(config[KEY])["step"] != "input":
        config["audience"] = ""


@pytest.mark.parametrize(
    ("trick", "reason"),
    [
        (without_the_charter, "before it has said what the run is"),
        (with_other_classes, "does not bear that site's signature"),
        (with_another_rate, "has changed 'lr'"),
        (with_another_audience, "out of turn"),
    ],
)
def test_sites_mask_nothing_unless_all_were_told_the_same(sites, trick, reason):
    federation = sites(ONE_EACH).with_keys(secure_aggregation=True)

    def alter(message):
        if "run-plan" in message.content["config"]:
            trick(message.content["config"])

    with pytest.raises((RunError, UserError), match=reason):
        federation.run("fedavg", MASKS, alter=alter)
    assert not any(entry.get("records") for name in ONE_EACH for entry in federation.sent(name))


def test_scores_cannot_stand_in_for_a_sites_update(sites):
    """With known values from all the others, the sum would give the one update away."""

    def score_instead(message):
        if at("input", "plain", "train")(message) or at("input", "slanted", "train")(message):
            message.metadata.message_type = "evaluate.counts"

    federation = sites(ONE_EACH).with_keys(secure_aggregation=True)
    with pytest.raises(RunError, match="asks for scores in a stage of training"):
        federation.run("fedavg", MASKS, alter=score_instead)
    assert not any(entry.get("records") for name in ("plain", "slanted") for entry in federation.sent(name))


def test_masks_do_not_cancel_between_sites_that_send_different_records(sites, monkeypatch):
    masked = OutgoingFilter.masked

    def with_another_name(outgoing, sums, *more):
        if outgoing.request.client == "tinted":
            sums = {f"{name}-too": record for name, record in sums.items()}
        return masked(outgoing, sums, *more)

    monkeypatch.setattr(OutgoingFilter, "masked", with_another_name)
    with pytest.raises(RunError, match="does not add up"):
        sites(ONE_EACH).with_keys().run("fedridge", SILOS | MASKS)


def test_an_unused_record_does_not_make_a_closed_form_question_new(sites):
    def with_a_record(message):
        if message.metadata.message_type == "train":
            message.content["bait"] = pack({"x": torch.zeros(1)})

    federation = sites(ONE_EACH).with_keys(secure_aggregation=True)
    federation.run("fedridge", SILOS | MASKS | {"sites": "plain,tinted"})
    with pytest.raises(RunError, match="with or without slanted would expose"):
        federation.run("fedridge", SILOS | MASKS, out="more", alter=with_a_record)


def test_too_large_a_group_is_refused_before_any_training(run):
    with pytest.raises(UserError, match="above the limit of 100"):
        run("fedridge", RIDGE | MASKS | {"dataset": "demo", "data": None, "domains": "plain", "clients": 120})
