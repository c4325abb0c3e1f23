"""The tutorials' commands work as they are written, and print what the tutorials show."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT
from tests.support.programs import need_nginx

STOP_JOBS = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT"


NUMBER = re.compile(r"[+−-]?\d(?:[\d,]*\d)?(?:\.\d+)?")


def value_of(number):
    return float(number.replace("−", "-").replace(",", ""))


def within(points):
    """Counts are exact. A percentage may be off by so many points, as CPUs round differently."""
    return lambda shown: pytest.approx(value_of(shown), abs=points if "." in shown else 0)


def nearly(shown):
    """Another CPU's rounding may relabel an image or two of a few dozen. A share has three decimals."""
    return within(0.04 if abs(value_of(shown)) <= 1 else 8)(shown)


def noisy(shown):
    """A private run draws its noise and its split anew."""
    return pytest.approx(value_of(shown), rel=0.25)


def assert_printed(passage, printed, expected):
    """The same words, and figures as `expected`. The columns' widths follow the figures, so they do not count."""
    passage = " ".join(passage.split())
    pattern = f"({NUMBER.pattern})".join(map(re.escape, NUMBER.split(passage)))
    found = [list(map(value_of, match.groups())) for match in re.finditer(pattern, " ".join(printed.split()))]
    assert list(map(expected, NUMBER.findall(passage))) in found, f"{passage}\nis not in\n{printed}"


def follow(tutorial, folder, expected_in):
    """`expected_in(passage)` says how close its figures must be."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorials" / tutorial).read_text(), re.DOTALL)
    for kind, text in blocks:
        if kind in ("python", "toml"):
            (folder / text.split()[1]).write_text(text)  # Its first line is a comment with its name.
    script = "\n".join([STOP_JOBS, *(text for kind, text in blocks if kind == "sh")])
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "80"}
    with (log := folder / "printed.log").open("w") as file:
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, stdout=file, stderr=file, timeout=1200)
    assert done.returncode == 0, log.read_text()

    for shown in (text for kind, text in blocks if kind == "text"):
        for passage in shown.split("…"):
            assert_printed(passage, log.read_text(), expected_in(passage))


@pytest.mark.parametrize(
    "printed", ["3 sites reach 90.0", "3 sites reach 87.9", "4 sites reach 85.0", "3 towns reach 85.0"]
)
def test_a_wrong_figure_is_noticed(printed):
    assert_printed("3 sites reach 85.0", "So 3  sites reach 86.5.", within(2))
    with pytest.raises(AssertionError):
        assert_printed("3 sites reach 85.0", printed, within(2))


@pytest.mark.system
def test_the_hospital_study(tmp_path, real_data):
    shutil.unpack_archive(real_data / "breast-ultrasound.tar.gz", tmp_path)
    follow("hospital-study.md", tmp_path, lambda passage: nearly)
    assert (tmp_path / "each-image.csv").read_text().count("\n") == 1 + 232
    assert all((tmp_path / name).stat().st_size for name in ("study.html", "mistakes.png", "model.html", "model.onnx"))
    assert len(list((tmp_path / "maps").glob("*.png"))) == 1


@pytest.mark.system
def test_the_private_federation(tmp_path):
    need_nginx()
    follow("private-federation.md", tmp_path, lambda passage: noisy if "overall" in passage else within(0.7))
    assert '"masked": true' in (tmp_path / "state/north/sent.jsonl").read_text()
    assert (tmp_path / "labels.csv").read_text().count("demo/slanted/7/") == 45


@pytest.mark.system
def test_the_new_method(tmp_path):
    follow("new-method.md", tmp_path, lambda passage: within(4))
    assert "smooth" in (tmp_path / "report.html").read_text()
