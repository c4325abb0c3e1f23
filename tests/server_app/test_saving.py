"""A round's files are written while the next round trains."""

import threading

import pytest
import torch

from fedshift.server_app.checkpoint import Progress, Snapshot, load_checkpoint
from fedshift.server_app.saving import Saver
from tests.support.helpers import Finished, halves, raising_in_round


@pytest.fixture
def slow_disk(monkeypatch):
    """No round's checkpoint is written before the run has to wait for it."""
    is_awaited = threading.Event()
    is_awaited.set()

    def before(owner, name, action):
        original = getattr(owner, name)

        def preceded(*arguments):
            action()
            original(*arguments)

        monkeypatch.setattr(owner, name, preceded)

    before(Snapshot, "save", lambda: is_awaited.wait(60))
    before(Saver, "wait", is_awaited.set)
    before(Saver, "close", is_awaited.set)
    before(Saver, "start", is_awaited.clear)


def rounds_saved_while_training(run, out, method, settings):
    """By the round and the stage."""
    saved = {}

    def look(message, reply):
        if message.metadata.message_type == "train":
            order = message.content["config"]
            saved[order["round"], order["stage"]] = load_checkpoint(out / "checkpoint.safetensors")[0].rounds
        return reply

    run(method, settings, out=out, intercept=look)
    return saved


def test_clients_train_while_the_round_before_is_saved(run, tmp_path, slow_disk):
    saved = rounds_saved_while_training(run, tmp_path / "run", "finetune", {"domains": "plain", "rounds": 3})
    assert saved == {(1, "train"): 0, (2, "train"): 0, (3, "train"): 1}
    assert load_checkpoint(tmp_path / "run/checkpoint.safetensors")[0].rounds == 3


def test_a_client_with_state_waits_for_the_checkpoint(run, tmp_path, slow_disk):
    """The target keeps its momentum, and the sources keep nothing."""
    saved = rounds_saved_while_training(run, tmp_path / "run", "pl", {"rounds": 3})
    assert (saved[3, "train"], saved[3, "adapt"]) == (1, 2)


def test_an_interrupted_run_ends_its_save_before_it_is_marked(run, tmp_path, slow_disk):
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "run", intercept=raising_in_round(2, KeyboardInterrupt))
    results = Finished(tmp_path / "run").results
    assert (results["status"], results["rounds"]) == ("stopped", 1)
    assert load_checkpoint(tmp_path / "run/checkpoint.safetensors")[0].rounds == 1


def test_a_snapshot_keeps_what_the_next_round_changes_in_place(tmp_path):
    server, _ = halves("finetune")
    server.state["prior"] = {"shares": torch.zeros(3)}
    progress = Progress(method="finetune", images="", frozen="")
    snapshot = Snapshot(server, progress)
    server.state["prior"]["shares"] += 1
    progress.devices["plain"] = "cpu"
    snapshot.save(tmp_path / "checkpoint")
    saved, _, state = load_checkpoint(tmp_path / "checkpoint")
    assert (saved.devices, state["prior"]["shares"].tolist()) == ({}, [0, 0, 0])
