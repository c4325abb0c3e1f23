"""The CUDA branches, on a pretend GPU. This is no run on a real one; test_cuda.py is."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from fedshift.common.errors import RunError
from fedshift.common.storage.cache import cache_root
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from fedshift.strategies import method_references
from tests.support import pretend_cuda
from tests.support.helpers import QUICK_OPTIONS, same
from tests.support.pretend_cuda import scenes

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("pretend-cuda")]

QUICK = QUICK_OPTIONS | {"cpga": {"generator-steps": 32}}
VARIANTS = [
    ("fdac", {"augmentation": "ssrt"}),
    ("fdac", {"augmentation": "ssrt-original"}),
    ("fdac", {"augmentation": "mixup"}),
    ("fdac", {"variant": "released"}),
]
FAULTY = """
from fedshift.common.method import Client, IncrementalMethod
import torch

class FaultyClient(Client):
    def loss(self, batch):
        return super().loss(batch) + {}

class Faulty(IncrementalMethod):
    client = FaultyClient
"""


@pytest.fixture(scope="module")
def on_gpu():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pretend_cuda.install) as process:
        yield lambda scene, *arguments: process.submit(scene, *arguments).result()


@pytest.fixture
def settings(digits):
    return {"data": str(digits), "domains": "plain,tinted", "device": "cuda", "allow-per-image": True, "rounds": 1}


@pytest.mark.parametrize(("method", "more"), [(name, QUICK.get(name, {})) for name in method_references()] + VARIANTS)
def test_every_method_trains_without_waiting_and_predicts_as_a_cpu_does(
    on_gpu, settings, digits, tmp_path, method, more
):
    results, steps, waits = on_gpu(scenes.train, method, settings | more | {"augment": "crop-flip"}, tmp_path)
    assert set(results["devices"].values()) == {"cuda (pretend)"}
    assert results["dropped_replies"] == 0
    assert waits == {}
    assert steps > 0 or method.startswith("fedridge")
    device, probabilities = on_gpu(scenes.predict, tmp_path, digits)
    expected = Predictor(tmp_path, "cpu", site="plain").probabilities(image_files(digits)[::6]).numpy()
    assert device == "cuda"
    assert probabilities == pytest.approx(expected, abs=1e-4)


def test_the_gpu_catches_a_tensor_left_behind_and_a_wait(on_gpu, settings, tmp_path):
    (tmp_path / "left.py").write_text(FAULTY.format("torch.ones(1).add(batch.y).sum()"))
    with pytest.raises(RunError, match="found cuda:0 and cpu"):
        on_gpu(scenes.train, f"{tmp_path}/left.py:Faulty", settings, tmp_path / "left")
    (tmp_path / "waiting.py").write_text(FAULTY.format("batch.y.sum().item()"))
    _, steps, waits = on_gpu(scenes.train, f"{tmp_path}/waiting.py:Faulty", settings, tmp_path / "waiting")
    assert waits == {f"_local_scalar_dense at {tmp_path}/waiting.py:7": steps}


def test_a_cpu_never_reads_the_frozen_outputs_that_a_gpu_cached(on_gpu, run, settings, tiny_vit, tmp_path):
    settings |= tiny_vit | {"image-size": 12}
    expected = run("fdac", settings | {"device": "cpu"}).weights
    before = set(cache_root().glob("features-*/*/*"))
    _, steps, waits = on_gpu(scenes.train, "fdac", settings, tmp_path / "on-GPU")
    of_the_gpu = set(cache_root().glob("features-*/*/*")) - before
    assert of_the_gpu
    assert steps
    assert not waits
    for file in of_the_gpu:
        file.write_bytes(b"\1" * file.stat().st_size)
    assert same(expected, run("fdac", settings | {"device": "cpu"}).weights)


@pytest.mark.parametrize("command", ["predict", "report"])
def test_commands_leave_the_gpu_alone_when_told_to(on_gpu, run, digits, tmp_path, command):
    folder = run(settings={"domains": "plain", "rounds": 1}).folder
    more = {"predict": [digits], "report": ["--html", tmp_path / "a.html"]}
    status, output, used_the_gpu = on_gpu(scenes.command, command, folder, *more[command], "--device", "cpu")
    assert (status, used_the_gpu) == (0, False), output
    status, output, used_the_gpu = on_gpu(scenes.command, command, folder, *more[command])
    assert (status, used_the_gpu) == (0, True), output
