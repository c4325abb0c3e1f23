"""Ways in which federated and continual learning code is known to go wrong."""

import gc
import json

import pytest
import torch
from flwr.app import Error, Message
from hypothesis import given
from hypothesis import strategies as st

from fedshift.client_app.state import StateStore
from fedshift.common.errors import RunError, UserError
from fedshift.common.method import average
from fedshift.common.protocol.wire import pack, unpack
from fedshift.common.storage import files
from fedshift.common.storage.run_folder import RunFolder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.server_app.saving import Saver
from tests.support.helpers import Traffic, garbage, halves, same, tensor_images

DTYPES = [torch.float32, torch.float64, torch.float16, torch.int64, torch.bool]


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3)), max_size=6))
def test_packing_keeps_names_order_shapes_and_dtypes(kinds):
    tensors = {f"t{9 - n}": (torch.randn(shape) * 9).to(dtype) for n, (dtype, shape) in enumerate(kinds)}
    record = pack(tensors)
    assert len(record) == len({dtype for dtype, _ in kinds}) + 1
    torch.testing.assert_close(unpack(record), tensors, rtol=0, atol=0)
    assert list(unpack(record)) == list(tensors)


def test_buffers_are_averaged_by_image_count_and_counters_stay_integers(run):
    traffic, counts = Traffic(), []

    def note(message, reply):
        if message.metadata.message_type == "train":
            counts.append(reply.content["metrics"]["examples"])
        return traffic(message, reply)

    weights = run(settings={"domains": "plain", "rounds": 1}, intercept=note).weights
    key = "trunk.stem.0.1.running_mean"
    expected = sum(up["weights"][key] * count for (_, _, up), count in zip(traffic, counts, strict=True)) / sum(counts)
    assert len(set(counts)) > 1
    assert expected.abs().sum() > 0
    torch.testing.assert_close(weights[key], expected)
    counter = weights["trunk.stem.0.1.num_batches_tracked"]
    assert (counter.dtype, counter.shape) == (torch.int64, ())
    assert counter > 0


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=10))
def test_averaging_equal_models_changes_nothing(shares):
    model = {"w": torch.randn(50)}
    assert same(average([model] * len(shares), shares), model)


def spoil(reply, change):
    weights = unpack(reply.content["weights"])
    change(weights)
    reply.content["weights"] = pack(weights)
    return reply


def no_images(message, reply):
    reply.content["metrics"]["examples"] = 0
    return reply


BAD_REPLIES = {
    "NaN or infinity": lambda m, reply: spoil(reply, lambda w: w["classifier.bias"].fill_(torch.nan)),
    "not torch.float32 (4,)": lambda m, reply: spoil(reply, lambda w: w.update({"classifier.bias": torch.zeros(1)})),
    "'positions' is missing": lambda m, reply: spoil(reply, lambda w: w.pop("positions")),
    "no images": no_images,
    "cannot be read": garbage,
    "it crashed": lambda message, reply: Message(Error(2, "it crashed"), reply_to=message),
}


def only_for(client, fault):
    def intercept(message, reply):
        is_hit = message.metadata.message_type == "train" and message.content["config"]["client"] == client
        return fault(message, reply) if is_hit else reply

    return intercept


@pytest.mark.parametrize("reason", BAD_REPLIES)
def test_a_bad_reply_is_dropped_and_named(run, reason):
    settings = {"domains": "plain", "round-timeout": 0.01, "quorum": 0.1}
    spoilt = run("reffil", settings, intercept=only_for("client-0001", BAD_REPLIES[reason]))
    assert reason in spoilt.metrics[0]["stages"][0]["dropped"]["client-0001"]
    assert spoilt.results["dropped_replies"] == 2
    assert same(spoilt.weights, run("reffil", settings, intercept=only_for("client-0001", lambda *_: None)).weights)


def test_silent_clients_end_the_run_with_the_reason(run, tmp_path):
    def lose(message, reply):
        return reply if message.metadata.message_type == "query" else None

    with pytest.raises(RunError, match="client-0002: no reply within"):
        run(settings={"round-timeout": 0.05}, out=tmp_path / "out", intercept=lose)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["status"] == "failed"
    assert "no reply" in results["reason"]
    with pytest.raises(RunError, match="No SuperNode"):
        run(settings={"round-timeout": 0.05}, nodes=())


def test_a_missing_score_fails_the_run_instead_of_skewing_it(run):
    def lose_one(message, reply):
        scoring = message.metadata.message_type == "evaluate"
        return None if scoring and message.content["config"]["client"] == "client-0000" else reply

    with pytest.raises(RunError, match="incomplete"):
        run(settings={"round-timeout": 0.05, "test-fraction": 0.6}, intercept=lose_one)


def test_tiny_shards_and_a_last_batch_of_one(run):
    finished = run("reffil", {"clients": 9, "clients-per-round": 9, "new-clients": 0, "batch-size": 2, "image-size": 8})
    assert finished.results["dropped_replies"] == 0
    images = tensor_images(torch.arange(9.0))
    assert [len(batch.x) for batch in images.shuffled(4, epochs=1)] == [4, 4]
    assert torch.cat([batch.x for batch in images.in_order(4)]).tolist() == list(range(9))


def test_scoring_changes_no_buffer_and_no_result(run):
    _, client = halves("finetune")
    before = {name: tensor.clone() for name, tensor in client.model.state_dict().items()}
    client.data.outputs(client.model)
    assert same(before, client.model.state_dict())
    assert client.model.training
    often = run("reffil", {"eval-every": 1, "augment": "crop-flip"})
    assert all("pooled_accuracy" in row for row in often.metrics)
    assert same(often.weights, run("reffil", {"augment": "crop-flip"}).weights)


def test_the_seed_alone_decides_the_weights(run):
    from fedshift.launch.engines.inline import InlineGrid

    first = run("reffil", {"augment": "crop"})
    pull = InlineGrid.pull_messages
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InlineGrid, "pull_messages", lambda grid, ids: pull(grid, list(ids)[::-1]))
        assert same(first.weights, run("reffil", {"augment": "crop"}, nodes=(77, 5, 1234)).weights)
    assert not same(first.weights, run("reffil", {"augment": "crop", "seed": 1}).weights)


@pytest.mark.parametrize("fatal_round", [1, 2, 3, 6], ids=["first", "boundary", "mid-task", "last"])
def test_a_run_that_dies_while_saving_resumes_exactly(run, tmp_path, monkeypatch, fatal_round):
    whole, out, sync = run("reffil", out=tmp_path / "whole/run"), tmp_path / "broken/run", files.os.fsync

    def fail(descriptor):
        metrics = out / "metrics.jsonl"
        if metrics.exists() and len(metrics.read_text().splitlines()) == fatal_round:
            raise OSError("No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files.os, "fsync", fail)
        run("reffil", out=out)
    resumed = run("reffil", out=out, resume=True)
    assert same(whole.weights, resumed.weights)
    assert [row["round"] for row in resumed.metrics] == [1, 2, 3, 4, 5, 6]
    assert resumed.results | {"seconds": 0} == whole.results | {"seconds": 0}


def test_client_state_rolls_back_and_does_not_pile_up(tmp_path):
    store = StateStore(tmp_path, "a/site")
    for step in [(1, 0), (2, 0), (3, 0), (3, 1)]:
        store.save(step, {"s": {"step": torch.tensor(step)}})
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3
    assert store.load((3, 0))["s"]["step"].tolist() == [2, 0]
    assert store.load((4, 0))["s"]["step"].tolist() == [2, 0]


def test_a_run_folder_is_never_overwritten_shared_or_resumed_with_other_data(run, own_digits):
    settings = {"data": str(own_digits), "rounds": 1}
    folder = run(settings=settings).folder
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(UserError, match="already holds a run"):
        run(settings=settings, out=folder)
    with RunFolder(folder).claimed(resume=True), pytest.raises(UserError, match="Another run"):
        run(settings=settings, out=folder, resume=True)
    with pytest.raises(UserError, match="began with finetune"):
        run("fedlwf", settings, out=folder, resume=True)
    image_files(own_digits)[0].unlink()
    with pytest.raises(UserError, match="have changed"):
        run(settings=settings, out=folder, resume=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_memory_levels_off(run, monkeypatch):
    monkeypatch.setattr(Saver, "start", lambda saver, save: save())  # A save that is under way holds a model.
    live = []

    def count(message, reply):
        config = message.content["config"]
        if config.get("stage") == "train" and config["round"] in (4, 12):
            gc.collect()
            live.append(sum(type(thing) in (torch.Tensor, torch.nn.Parameter, Message) for thing in gc.get_objects()))
        return reply

    run("reffil", {"domains": "plain", "rounds": 12, "clients-per-round": 1}, intercept=count)
    assert live[1] <= live[0]


def test_cuda_is_never_silently_replaced(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="no CUDA device"):
        run(settings={"device": "cuda"})
    assert set(run(settings={"device": "auto"}).results["devices"].values()) == {"cpu"}
