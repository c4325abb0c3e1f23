"""The parts of the GPU path that a CPU can exercise."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.client_app.loading.feeds import Feeds, Prefetching, Resident
from fedshift.common import machine
from fedshift.common.errors import UserError
from fedshift.common.training.devices import device_warning, pick_device
from fedshift.launch.engines import cluster
from tests.support.helpers import ROOT, Finished, configure, fedshift, same, set_flags, short_settings

CPU, GIB = torch.device("cpu"), 2**30


@pytest.mark.parametrize(("method", "pretrained"), [("reffil", False), ("shot", True)])
def test_resident_and_prefetched_shards_give_the_same_weights(run, monkeypatch, tiny_vit, method, pretrained):
    settings = tiny_vit if pretrained else {"augment": "crop-flip", "batch-size": 3}
    direct = run(method, settings)
    for budget in (0, GIB):
        monkeypatch.setattr(Feeds, "on", lambda device, budget=budget: Feeds(device, budget))
        assert same(direct.weights, run(method, settings).weights)


def test_shards_stay_within_the_budget_and_the_next_batch_is_read_once():
    reads = []

    def read(index):
        reads.append(index.tolist())
        return index.clone()

    feeds = Feeds(CPU, budget=8 * 25)
    first, second = (feeds.feed(key, read, 10) for key in "ab")
    assert isinstance(first, Resident)
    assert feeds.feed("a", read, 10) is first
    feeds.feed("c", read, 10)
    assert feeds.feed("a", read, 10) is first
    assert feeds.feed("b", read, 10) is not second
    large = feeds.feed("d", read, 26)
    assert isinstance(large, Prefetching)
    large.ahead(torch.tensor([20, 3]))
    assert large(torch.tensor([20, 3])).tolist() == [20, 3]
    assert large(torch.tensor([4])).tolist() == [4]
    assert reads.count([20, 3]) == 1


@pytest.mark.parametrize(
    ("gpus", "workers", "share"),
    [
        ([], 10, 0),
        ([12], 1, 1),
        ([48, 48], 6, 0.3333),
        ([80], 4, 0.25),
        ([44.4], 3, 0.3333),
        ([47.5], 3, 0.3333),
        ([31.7], 2, 0.5),
        ([23.6], 1, 1),
        ([80] * 4, 10, 0.3333),
    ],
)
def test_workers_share_large_gpus(monkeypatch, gpus, workers, share):
    monkeypatch.setattr(cluster, "cores", lambda: 32)
    monkeypatch.setattr(cluster, "_WORKER_MEMORY", 1)
    pool = cluster.local_pool(configure().settings, 10, [int(size * GIB) for size in gpus])
    assert (pool.workers, pool.gpus_each) == (workers, share)


@pytest.fixture(scope="module")
def old_driver(tmp_path_factory):
    """An environment with stand-ins for NVIDIA's libraries: one GPU, whose driver knows only CUDA 10."""
    if not (torch.version.cuda and shutil.which("cc")):
        pytest.skip("it needs a PyTorch for CUDA, and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    sources = {
        "libcuda.so.1": "int cuInit(int f) { return 0; } int cuDriverGetVersion(int *v) { *v = 10000; return 0; }",
        "libnvidia-ml.so.1": "int nvmlInit() { return 0; } int nvmlDeviceGetCount_v2(int *n) { *n = 1; return 0; }",
    }
    for name, source in sources.items():
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", folder / name, "-"], input=source.encode(), check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.system
def test_an_old_driver_is_named_and_auto_takes_the_cpu(old_driver, tmp_path):
    words = ["run", "--method", "finetune", "--domains", "plain", "--set", "rounds=1", "--out", tmp_path]
    refused = fedshift(*words, "--set", "device=cuda", env=old_driver)
    assert refused.returncode == 2
    assert "driver on your system is too old" in refused.stderr
    done = fedshift(*words, env=old_driver)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout + done.stderr).count("too old") == 1, done.stdout + done.stderr
    assert set(Finished(tmp_path).results["devices"].values()) == {"cpu"}


def test_a_gpu_too_old_for_the_kernels_is_named(monkeypatch):
    gpu = {"is_available": True, "device_count": 1, "init": None, "get_device_name": "Tesla V100"}
    gpu |= {"get_device_capability": (7, 0), "get_arch_list": ["sm_75", "sm_100", "compute_120"]}
    for name, answer in gpu.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer: answer)
    assert pick_device("auto") == CPU
    assert "Tesla V100 is too old" in device_warning("auto")
    with pytest.raises(UserError, match=r"capability is 7\.0, and the kernels need 7\.5"):
        pick_device("cuda")


@pytest.mark.system
def test_without_a_compiler_a_run_goes_on_uncompiled(run, digits, tmp_path):
    settings = short_settings("finetune", {"data": digits, "compile": "true", "engine": "inline"})
    env = os.environ | {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "compiled")}
    done = fedshift("run", "--out", tmp_path / "asked", *set_flags(settings), env=env)
    assert done.returncode == 0, done.stderr
    assert "without compile=true" in done.stderr, done.stderr
    assert same(run().weights, Finished(tmp_path / "asked").weights)


@pytest.mark.system
def test_the_gpu_benchmark_runs_to_its_end():
    words = [sys.executable, ROOT / "benchmarks/gpu.py", "--tiny"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines() if "accuracy" in line} == {"reffil", "fdac"}


@pytest.mark.parametrize(
    ("membership", "files", "cores", "gib"),
    [
        ("0::/", {"cpu.max": "100000 100000", "memory.max": 3 * GIB}, 1, 3),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, 64),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 64),
        ("1:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100}, 3, 64),
        ("1:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": GIB}, 8, 1),
    ],
)
def test_quotas_limit_the_cores_and_the_memory(monkeypatch, tmp_path, membership, files, cores, gib):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: range(8))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    assert (machine.cores(), machine.memory()) == (cores, gib * GIB)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
@pytest.mark.parametrize("words", [["predict", "run", "images"], ["export", "run", "--onnx", "model.onnx"]])
def test_a_device_that_is_not_there_is_refused(words):
    for device, message in (("cuda", "sees no CUDA device"), ("gpu", "must be auto, cpu or cuda")):
        done = CliRunner().invoke(app, [*words, "--device", device])
        assert done.exit_code == 2
        assert message in done.output
