import pytest
import torch

from fedshift.common.method import Client
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from fedshift.strategies import method_references

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("method", method_references())
@pytest.mark.parametrize("pretrained", [False, True])
def test_every_method_trains_and_predicts_on_cuda(run, digits, tiny_vit, method, pretrained):
    if pretrained and method == "fedbn":
        pytest.skip("a transformer has no BatchNorm")
    finished = run(method, {"device": "cuda", "allow-per-image": True, **(tiny_vit if pretrained else {})})
    assert finished.results["dropped_replies"] == 0
    assert all(device.startswith("cuda") for device in finished.results["devices"].values())
    assert Predictor(finished.folder, site="plain").probabilities(image_files(digits)).isfinite().all()


def test_gpu_memory_levels_off(run):
    used = []

    def note(message, reply):
        used.append(torch.cuda.memory_allocated())
        return reply

    run("reffil", {"device": "cuda", "domains": "plain", "rounds": 20}, intercept=note)
    assert max(used[len(used) // 2 :]) <= 1.1 * max(used[: len(used) // 2])


@pytest.mark.parametrize("method", ["finetune", "reffil"])
def test_a_training_step_never_waits_for_the_gpu(run, monkeypatch, method):
    fit = Client.fit

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            fit(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run(method, {"device": "cuda", "augment": "crop-flip"})  # cuDNN times its kernels here, which does wait.
    monkeypatch.setattr(Client, "fit", strict)
    assert run(method, {"device": "cuda", "augment": "crop-flip"}).results["dropped_replies"] == 0
