"""The tutorials' commands work as they are written, and print what the tutorials show."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT

pytestmark = pytest.mark.slow
STOP_JOBS = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"


def without_figures(text):
    """Figures vary with the CPU and the noise, and the columns' widths with them."""
    return re.sub(r"\s+", " ", re.sub(r"[+−-]?\d[\d.,]*", "#", text))


def follow(tutorial, folder):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorials" / tutorial).read_text(), re.DOTALL)
    for kind, text in blocks:
        if kind in ("python", "toml"):
            (folder / text.split()[1]).write_text(text)  # Its first line is a comment with its name.
    script = "\n".join([STOP_JOBS, *(text for kind, text in blocks if kind == "sh")])
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (log := folder / "printed.log").open("w") as file:
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, stdout=file, stderr=file, timeout=1200)
    assert done.returncode == 0, log.read_text()

    printed = without_figures(log.read_text())
    for shown in (text for kind, text in blocks if kind == "text"):
        for passage in shown.split("…"):
            assert without_figures(passage).strip() in printed


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on the PATH")
def test_the_hospital_study(tmp_path):
    follow("hospital-study.md", tmp_path)
    assert '"masked": true' in (tmp_path / "state/north/sent.jsonl").read_text()
    assert (tmp_path / "labels.csv").read_text().count("demo/slanted/7/") == 45


def test_the_new_method(tmp_path):
    follow("new-method.md", tmp_path)
    assert "smooth" in (tmp_path / "report.html").read_text()
