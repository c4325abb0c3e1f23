"""What every built-in method and example must do. The tests of one method share its short runs."""

import json
import shutil
from typing import NamedTuple

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from fedshift.datasets.folders.class_folders import image_files
from fedshift.strategies import find_method, method_references
from fedshift.testing import checks_of
from tests.support.helpers import QUICK_OPTIONS, ROOT, Finished, Traffic, same, short_run
from tests.support.inputs import cli

pytestmark = pytest.mark.runs

CASES = {name: (name, {}) for name in method_references()}
CASES |= {f"{name}-no-pool": (name, {"pool": False}) for name in ("fedl2p", "feddualprompt")}
CASES["min-entropy"] = (f"{ROOT}/examples/min_entropy.py:MinEntropy", {})  # The guide's own test checks FedProx.
ADAPTATION = [name for name, (method, _) in CASES.items() if find_method(method).scenario == "adaptation"]


def each(names):
    """One worker gets all the tests of a method."""
    cases = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    return pytest.mark.parametrize("case", cases, scope="module")


class SharedRun(NamedTuple):
    settings: dict
    finished: Finished
    traffic: Traffic


@pytest.fixture(scope="module")
def data(digits, tmp_path_factory):
    """Each site has 23 images, and no layer is 23 wide."""
    folder = shutil.copytree(digits, tmp_path_factory.mktemp("data") / "digits")
    for domain in folder.iterdir():
        image_files(domain)[0].unlink()
    return folder


@pytest.fixture(scope="module")
def shared(case, data, tmp_path_factory):
    method, options = CASES[case]
    settings = {"data": str(data), "allow-per-image": True, **options, **QUICK_OPTIONS.get(case, {})}
    settings |= {"fall-back": False} if case in ADAPTATION else {}
    settings |= {"cv-folds": 1} if case == "fedridge-adapt" else {}
    finished = short_run(method, settings, tmp_path_factory.mktemp("shared") / "run", intercept=(traffic := Traffic()))
    return SharedRun(settings, finished, traffic)


@pytest.fixture(scope="module")
def checks(case):
    method, options = CASES[case]
    with checks_of(find_method(method), options) as checks:
        yield checks


@each(CASES)
def test_it_sends_only_what_it_declares(checks):
    checks.sends_only_what_it_declares()


@each(CASES)
def test_it_is_repeatable(checks):
    checks.is_repeatable()


@each(CASES)
def test_it_resumes_exactly(checks):
    checks.resumes_exactly()


@each(CASES)
def test_it_predicts_independently_of_the_batch(checks):
    checks.predicts_independently_of_the_batch()


@each(CASES)
@pytest.mark.system
def test_it_learns(checks):
    checks.learns(50)


@each(ADAPTATION)
def test_it_ignores_the_targets_labels(checks):
    checks.ignores_target_labels()


@each(CASES)
def test_it_trains_in_mixed_precision_and_keeps_its_weights_in_full(case, shared, tmp_path):
    method, _ = CASES[case]
    computed_in = set()
    with register_module_forward_hook(lambda module, inputs, output: computed_in.add(getattr(output, "dtype", None))):
        mixed = short_run(method, shared.settings | {"precision": "bf16"}, tmp_path / "run")
    takes_steps = not find_method(method).server.closed_form
    assert (torch.bfloat16 in computed_in) == takes_steps
    assert same(mixed.weights, shared.finished.weights) != takes_steps
    assert mixed.results["dropped_replies"] == 0
    assert torch.bfloat16 not in {tensor.dtype for tensor in mixed.weights.values()}


def tensors_in(traffic):
    records = [record for _, down, up in traffic for record in (*down.values(), *up.values())]
    return [item for record in records for item in record.items()]


@each(CASES)
def test_no_message_has_a_value_for_each_image_except_in_fada(case, shared):
    assert any(23 in tensor.shape for _, tensor in tensors_in(shared.traffic)) == (case == "fada")


@each([name for name in ADAPTATION if name != "fada"])
def test_in_adaptation_whatever_is_not_the_model_is_a_few_numbers(case, shared):
    shapes = {name: tensor.shape for name, tensor in shared.finished.weights.items()}
    if case == "fedridge-adapt":  # Its sums have the shapes of 32 features and 4 classes.
        shapes |= {"gram": (32 * 33 // 2,), "sums": (32, 4), "counts": (4,)}
    assert all(tensor.numel() <= 2 for name, tensor in tensors_in(shared.traffic) if shapes.get(name) != tensor.shape)


@each(method_references())
def test_the_list_of_methods_says_what_it_really_sends(case, shared):
    (listed,) = [row for row in json.loads(cli("methods", "--json").stdout) if row["name"] == case]
    assert {record for _, _, sent in shared.traffic for record in sent} == set(listed["sends"])
