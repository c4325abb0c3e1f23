import os

import pytest
import torch

from fedshift.common.method import Client
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from fedshift.strategies import method_references
from tests.support.helpers import QUICK_OPTIONS

# `make test-gpu` names the device, and must then fail without it.
DEVICE = os.environ.get("FEDSHIFT_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "")
pytestmark = pytest.mark.skipif(not DEVICE, reason="there is no CUDA device")
only_on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="a CPU cannot rehearse it")


@pytest.mark.parametrize("method", method_references())
@pytest.mark.parametrize("pretrained", [False, True])
def test_every_method_trains_and_predicts_on_cuda(run, digits, tiny_vit, method, pretrained):
    if pretrained and method == "fedbn":
        pytest.skip("a transformer has no BatchNorm")
    finished = run(
        method,
        {
            "device": DEVICE,
            "allow-per-image": True,
            **QUICK_OPTIONS.get(method, {}),
            **(tiny_vit if pretrained else {}),
        },
    )
    assert finished.results["dropped_replies"] == 0
    assert all(device.startswith(DEVICE) for device in finished.results["devices"].values())
    assert Predictor(finished.folder, site="plain").probabilities(image_files(digits)).isfinite().all()


@only_on_a_gpu
def test_gpu_memory_levels_off(run):
    used = []

    def note(message, reply):
        used.append(torch.cuda.memory_allocated())
        return reply

    run("reffil", {"device": "cuda", "domains": "plain", "rounds": 20}, intercept=note)
    assert max(used[len(used) // 2 :]) <= 1.1 * max(used[: len(used) // 2])


@only_on_a_gpu
@pytest.mark.parametrize("method", ["finetune", "reffil"])
def test_a_training_step_never_waits_for_the_gpu(run, monkeypatch, method):
    fit = Client.fit

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            fit(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run(method, {"device": "cuda", "augment": "crop-flip"})  # Loading the kernels does wait.
    monkeypatch.setattr(Client, "fit", strict)
    assert run(method, {"device": "cuda", "augment": "crop-flip"}).results["dropped_replies"] == 0
