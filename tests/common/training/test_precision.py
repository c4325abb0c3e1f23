"""What `precision=auto` becomes, and that a stored run keeps what it began with."""

import tomllib

import pytest
import torch

from fedshift.common.config import resolve
from fedshift.common.config.request import from_run_config, gather
from fedshift.common.models import resnet10
from fedshift.common.models.resnet10 import BasicBlock
from fedshift.common.training import devices
from fedshift.strategies import find_method
from tests.support.helpers import ROOT, configure, go_on, raising_in_round, same


@pytest.fixture
def machine(monkeypatch):
    """Call it to say whether the CPU has instructions for bfloat16."""
    return lambda is_fast: monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: is_fast)


def stored(finished):
    return tomllib.loads((finished.folder / "config.toml").read_text())["precision"]


def interrupted(run, out, precision):
    stop_in_round_two = raising_in_round(2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run(settings={"precision": precision}, out=out, intercept=stop_in_round_two)


@pytest.mark.parametrize(("is_fast", "chosen", "other"), [(True, "bf16", "fp32"), (False, "fp32", "bf16")])
def test_a_run_resumes_on_another_kind_of_cpu_in_the_precision_that_it_began_with(
    run, machine, tmp_path, is_fast, chosen, other
):
    machine(is_fast)
    interrupted(run, tmp_path / "moved", "auto")
    machine(not is_fast)
    resumed = go_on(None, tmp_path / "moved", resume=True)
    assert stored(resumed) == chosen
    assert same(resumed.weights, run(settings={"precision": chosen}).weights)
    assert not same(resumed.weights, run(settings={"precision": other}).weights)


def test_a_stored_auto_goes_on_in_fp32_on_a_fast_cpu(run, machine, tmp_path):
    """An `auto` that was left open means bfloat16 on GPUs only."""
    interrupted(run, tmp_path / "old", "fp32")
    config = tmp_path / "old" / "config.toml"
    config.write_text(config.read_text().replace('\nprecision = "fp32"', '\nprecision = "auto"'))
    machine(True)
    resumed = go_on(None, tmp_path / "old", resume=True)
    assert stored(resumed) == "auto"
    assert same(resumed.weights, run(settings={"precision": "fp32"}).weights)


def test_auto_is_left_open_where_the_clients_devices_are_unknown(machine, monkeypatch):
    def under_flwr_run():
        return resolve.resolve(from_run_config({"data": "/images"}, ROOT), find_method).settings

    machine(True)
    assert configure().settings.precision == "fp32"  # the demo
    assert configure(data="/images").settings.precision == under_flwr_run().precision == "bf16"
    assert configure(engine="deployment", dataset="folder").settings.precision == "auto"
    assert configure(data="/images", ray_address="127.0.0.1:1").settings.precision == "auto"
    monkeypatch.setattr(resolve, "uses_a_gpu", lambda wanted: True)
    assert (under_flwr_run().engine, under_flwr_run().precision) == ("ray", "auto")


def test_real_sites_do_not_inherit_a_simulations_bfloat16(run, tmp_path):
    earlier = run(settings={"precision": "bf16", "domains": "plain"})
    values = {"init-from": str(earlier.folder), "domains": "tinted"}

    def continued(**more):
        return resolve.plan(gather(None, values | more, tmp_path / "next", False), find_method).config.settings

    assert continued().precision == "bf16"
    assert continued(engine="deployment").precision == "auto"


@pytest.mark.parametrize(
    ("is_fast", "precision", "warns"), [(False, "bf16", True), (True, "bf16", False), (False, "fp32", False)]
)
def test_slow_bfloat16_gets_a_warning(machine, is_fast, precision, warns):
    machine(is_fast)
    assert bool(devices.precision_warning(precision, "cpu")) == warns


@pytest.mark.parametrize("side", [8, 7])
def test_a_shortcut_takes_every_second_pixel_in_both_precisions(side):
    block = BasicBlock(4, 8, 2)
    taken = []
    block.shortcut.register_forward_pre_hook(lambda module, inputs: taken.append(inputs[0]))
    x = torch.randn(2, 4, side, side).bfloat16()
    block(x.float())
    block.bfloat16()(x)
    assert torch.equal(taken[0], x[:, :, ::2, ::2].float())
    assert torch.equal(taken[1], x[:, :, ::2, ::2])


def test_bfloat16_trains_to_the_bits_of_a_shortcut_that_slices(run, monkeypatch):
    pooled = run(settings={"precision": "bf16"})
    monkeypatch.setattr(resnet10, "_subsample", lambda x, stride: x[:, :, ::stride, ::stride])
    assert same(pooled.weights, run(settings={"precision": "bf16"}).weights)
