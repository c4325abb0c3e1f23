"""A run knows the content of its images and of its outside code."""

import re
import sys

import pytest

from fedshift.client_app import app
from fedshift.common.errors import RunError, UserError
from fedshift.report.groups import collect
from tests.support.helpers import ROOT, configure, go_on, raising_in_round, same
from tests.support.inputs import cli

FEDPROX = (ROOT / "examples/fedprox.py").read_text()
SILOS = {"scenario": "cross-silo", "domains": "plain,slanted"}
BACKBONE = """
from torch import nn

def layers():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


def as_in_a_new_process(folder):
    """Forget every module that was read from the folder."""
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


def edit(file, old="mu / 2", new="mu / 20"):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    as_in_a_new_process(file.parent)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/prox.py").write_text(FEDPROX)
    (tmp_path / "code/net.py").write_text(BACKBONE)
    yield tmp_path / "code"
    as_in_a_new_process(tmp_path)


def stopped(run, method, settings, out):
    with pytest.raises(KeyboardInterrupt):
        run(method, settings, out=out, intercept=raising_in_round(2, KeyboardInterrupt))
    return out


def hash_to_accept(refusal):
    return re.search(r"--set accept-code=(\w+)", str(refusal))[1]


def test_built_in_code_has_no_hash():
    assert configure(method="reffil").code_hash() == ""


def test_the_hash_does_not_depend_on_where_the_file_lies(code):
    hashes = {
        configure(method=f"{file}:FedProx").code_hash() for file in (code / "prox.py", ROOT / "examples/fedprox.py")
    }
    assert len(hashes) == 1
    assert hashes != {""}


def test_the_hash_covers_a_module_that_the_method_imports(code, monkeypatch):
    monkeypatch.syspath_prepend(code)
    (code / "lab_method.py").write_text(f"{FEDPROX}\nfrom net import layers\n")
    before = configure(method="lab_method:FedProx").code_hash()
    edit(code / "net.py", "ReLU", "Tanh")
    assert configure(method="lab_method:FedProx").code_hash() != before


def test_a_run_resumes_on_unchanged_code_that_has_moved(run, code, tmp_path):
    unbroken = run(f"{code}/prox.py:FedProx", SILOS)
    folder = stopped(run, f"{code}/prox.py:FedProx", SILOS, tmp_path / "stopped")
    code.rename(tmp_path / "moved")
    resumed = go_on(None, folder, resume=True, method=f"{tmp_path}/moved/prox.py:FedProx")
    assert same(unbroken.weights, resumed.weights)


def test_an_edited_backbone_does_not_resume(run, code, tmp_path):
    folder = stopped(
        run, "fedavg", {"backbone": f"{code}/net.py:layers", "trainable-blocks": "all"}, tmp_path / "stopped"
    )
    edit(code / "net.py", "ReLU", "Sigmoid")
    with pytest.raises(UserError, match="code of the method or the backbone has changed"):
        go_on(None, folder, resume=True)


def test_an_edited_method_resumes_only_once_accepted_and_is_never_averaged_with_either_code(run, code, tmp_path):
    method, runs = f"{code}/prox.py:FedProx", tmp_path / "runs"
    run(method, SILOS | {"seed": 0}, out=runs / "old")
    stopped(run, method, SILOS | {"seed": 1}, runs / "both")
    edit(code / "prox.py")
    with pytest.raises(UserError, match="has changed since this run began") as refusal:
        go_on(None, runs / "both", resume=True)
    go_on(None, runs / "both", resume=True, **{"accept-code": hash_to_accept(refusal.value)})
    for seed in (2, 3):
        run(method, SILOS | {"seed": seed}, out=runs / f"new-{seed}")
    (table,), _ = collect([runs])
    assert sorted(len(row.records) for row in table.groups) == [1, 1, 2]


def test_an_acceptance_does_not_cover_the_next_edit(run, code, tmp_path):
    method = f"{code}/prox.py:FedProx"
    folder = stopped(run, method, SILOS, tmp_path / "stopped")
    edit(code / "prox.py")
    accepted = configure(method=method).code_hash()
    edit(code / "prox.py")
    with pytest.raises(UserError, match="has changed since this run began"):
        go_on(None, folder, resume=True, **{"accept-code": accepted})


def test_evaluate_scores_with_edited_code_only_once_accepted(run, code, digits):
    command = ["evaluate", run(f"{code}/prox.py:FedProx", SILOS).folder, "--data", digits]
    edit(code / "prox.py")
    refusal = cli(*command).stderr
    assert "has changed since this model was trained" in refusal
    assert cli(*command, "--set", f"accept-code={hash_to_accept(refusal)}").exit_code == 0


def restarting_after(change):
    """An `intercept`: after the first reply, make the change and replace the worker."""
    pending = [change]

    def intercept(message, reply):
        if message.metadata.message_type == "train" and pending:
            pending.pop()()
            app._prepared.cache_clear()
        return reply

    return intercept


def test_a_restarted_worker_refuses_edited_code(run, code):
    with pytest.raises((UserError, RunError), match="not that with which the server began"):
        run(f"{code}/prox.py:FedProx", SILOS, intercept=restarting_after(lambda: edit(code / "prox.py")))


def test_a_restarted_worker_refuses_class_folders_that_were_swapped(run, own_digits):
    def swap():
        for old, new in ("0x", "10", "x1"):
            (own_digits / "plain" / old).rename(own_digits / "plain" / new)

    with pytest.raises((UserError, RunError), match="images or their labels have changed"):
        run("fedavg", SILOS | {"data": str(own_digits)}, intercept=restarting_after(swap))
