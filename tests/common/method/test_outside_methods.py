import re
import sys

import pytest

from fedshift.common.config.request import gather
from fedshift.common.config.resolve import resolve
from fedshift.common.errors import UserError
from fedshift.common.storage.run_folder import RunFolder
from fedshift.strategies import find_method, method_references
from tests.support.helpers import ROOT, configure, same

FEDPROX = ROOT / "examples" / "fedprox.py"


def test_fedprox_is_short_and_its_term_counts(run):
    assert len(FEDPROX.read_text().splitlines()) <= 40
    settings = {"domains": "plain", "local-epochs": 2}
    base = run("finetune", settings).weights
    assert same(base, run(f"{FEDPROX}:FedProx", settings | {"mu": 0}).weights)
    assert not same(base, run(f"{FEDPROX}:FedProx", settings | {"mu": 1}).weights)
    with pytest.raises(UserError, match="mu='-1'"):
        configure(method=f"{FEDPROX}:FedProx", mu="-1")


def test_a_module_and_an_entry_point(run, tmp_path, monkeypatch):
    (tmp_path / "my_lab.py").write_text(FEDPROX.read_text())
    (info := tmp_path / "my_lab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-lab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fedshift.methods]\nlab-prox = my_lab:FedProx\nreffil = my_lab:FedProx\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "lab-prox" in method_references()
    assert find_method("reffil").name == "reffil"
    by_name, by_module = (run(method, {"mu": 0.5, "domains": "plain"}) for method in ("lab-prox", "my_lab:FedProx"))
    assert same(by_name.weights, by_module.weights)
    assert by_name.results["method"] == "fedprox"
    assert "mu = 0.5" in (by_name.folder / "config.toml").read_text()


def test_an_own_setting_may_share_a_common_name(tmp_path):
    (tmp_path / "m.py").write_text(FEDPROX.read_text().replace("mu", "momentum"))
    config = configure(method=f"{tmp_path}/m.py:FedProx", momentum=5)
    assert (config.options.momentum, config.settings.momentum) == (5, 0.9)
    RunFolder(tmp_path).write_config(config.as_table())
    assert resolve(gather(tmp_path / "config.toml", {}, None, False), find_method) == config


def test_methods_that_cannot_be_loaded_are_explained(tmp_path):
    (tmp_path / "typo.py").write_text("def f(:\n")
    for reference, message in [
        (f"{FEDPROX}:Fedprox", "Did you mean 'FedProx'"),
        (str(FEDPROX), "Name the class too"),
        (f"{tmp_path}/none.py:M", "No such file"),
        (f"{tmp_path}/typo.py:M", r"SyntaxError.*line 1"),
        ("no.such.module:M", "No module named 'no'"),
    ]:
        with pytest.raises(UserError, match=message):
            find_method(reference)


@pytest.mark.system
def test_the_code_in_the_guide_runs(tmp_path, monkeypatch):
    """Blocks that begin with a file's name are written to it; then the guide's own tests are called."""
    blocks = re.findall(
        r"```python\n# (\S+\.py)\n(.*?)```", guide := (ROOT / "docs/guides/writing-a-method.md").read_text(), re.S
    )
    assert len(blocks) == guide.count("```python")
    for name, code in blocks:
        (tmp_path / name).write_text(code)
    assert FEDPROX.read_text().endswith((tmp_path / "fedprox.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    __import__("test_my_methods")
    tests = [test for name, test in vars(sys.modules["test_my_methods"]).items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()
