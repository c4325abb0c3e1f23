"""The demo of docs/guides/deployment.md, with the commands as they stand there."""

import json
import re
import secrets

import pytest

from tests.support.containers import Project, call
from tests.support.helpers import ROOT
from tests.support.rig import wait_for

pytestmark = pytest.mark.system


def test_the_demo_completes_its_runs_and_keeps_them(tmp_path):
    (offline := tmp_path / "offline.json").write_text(json.dumps({"networks": {"default": {"internal": True}}}))
    demo = Project(f"fedshift-test-{secrets.token_hex(4)}", ROOT, [ROOT / "docker-compose.yml", offline], {})
    documented = re.search(
        r"^docker compose (exec server .*--dataset demo.*)$", (ROOT / "docs/guides/deployment.md").read_text(), re.M
    )
    try:
        demo.compose("up", "--detach")
        assert call("docker", "wait", demo.container("first-run")).strip() == "0", demo.compose("logs")
        assert "Last" in demo.compose("logs", "first-run")
        assert "accuracy (%)" in demo.compose(*documented[1].split(), "--set", "rounds=2")
        wait_for(lambda: demo.compose("ps", "--format", "{{.Health}}").split() == ["healthy"] * 4, 90)

        demo.compose("down")
        demo.compose("run", "--rm", "--no-deps", "site-c", "sh", "-c", "test -s runs/fdac-*/predictions.csv")
        assert len(demo.compose("run", "--rm", "--no-deps", "server", "ls", "runs").split()) == 2
    finally:
        demo.remove()
