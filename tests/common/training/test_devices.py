"""The parts of the GPU path that a CPU can exercise."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.client_app import worker
from fedshift.client_app.loading.feeds import Feeds, Prefetching, Resident
from fedshift.common import machine
from fedshift.common.errors import UserError
from fedshift.common.training.devices import device_warning, pick_device
from fedshift.deploy.operator import bundles
from fedshift.deploy.site.site_bundle import SiteBundle
from fedshift.launch.engines import choice, cluster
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


@pytest.fixture
def gpus(monkeypatch):
    """Call it with the GPUs' compute capabilities. The kernels are for 7.5 and 8.0."""

    def install(*capabilities):
        current = [0]
        answers = {"is_available": True, "device_count": len(capabilities), "init": None, "get_device_name": "Card"}
        for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_80"]}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer: answer)
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda gpu: capabilities[getattr(gpu, "index", gpu) or 0]
        )
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
        monkeypatch.setattr(torch.cuda, "set_device", current.append)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    return install


def test_a_gpu_too_new_for_the_kernels_is_named(gpus):
    gpus((12, 0))
    assert pick_device("auto") == CPU
    assert "too new" in device_warning("auto")


def test_an_old_gpu_does_not_hide_a_good_one_and_fp32_is_fp32(gpus):
    gpus((6, 1), (8, 6))
    assert pick_device("auto") == torch.device("cuda", 1)
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp32"), ((8, 0), "bf16")])
def test_the_gpu_chooses_the_precision_of_the_frozen_blocks(gpus, capability, precision):
    gpus(capability)
    assert configure(method="fedridge", data="/images").settings.cache_precision == precision


def test_workers_go_by_the_free_memory_of_the_usable_gpus(gpus, monkeypatch):
    gpus((6, 1), (8, 6))
    monkeypatch.setattr(cluster, "cores", lambda: 32)
    monkeypatch.setattr(cluster, "_WORKER_MEMORY", 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ((1, 30)[gpu] * GIB, 80 * GIB))
    pool = choice._local_pool(SimpleNamespace(config=configure()))
    assert (pool.workers, pool.gpus) == (2, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    choice._hide_unusable_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_worker_ends_after_an_error_only_if_its_gpu_is_lost(monkeypatch, is_lost):
    def synchronize():
        if is_lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    exits = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(os, "_exit", exits.append)
    monkeypatch.setattr(worker, "app", lambda message, context: SimpleNamespace(has_error=lambda: True))
    worker.answer_in_a_worker(None, None)
    assert exits == [1] * is_lost


def test_under_the_gpu_overlay_a_site_does_not_fall_to_the_cpu(tmp_path, monkeypatch):
    bundles.create(tmp_path / "federation", "localhost", 8443, ["north", "south"])
    bundle = tmp_path / "federation/sites/north"
    assert SiteBundle.read(bundle, tmp_path, tmp_path / "state").node.device == "auto"
    for name, value in yaml.safe_load((bundle / "compose.gpu.yaml").read_text())["services"]["site"][
        "environment"
    ].items():
        monkeypatch.setenv(name, value)
    assert SiteBundle.read(bundle, tmp_path, tmp_path / "state").node.device == "cuda"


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
