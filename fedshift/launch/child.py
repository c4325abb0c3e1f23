"""`fedshift run` in a process of its own, for a Python caller that must outlive it, such as a notebook."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w


def start_run(
    settings: Mapping[str, Any], out: Path, resume: bool, scratch: Path, **streams: Any
) -> subprocess.Popen[str]:
    """Paths in `settings` must be absolute. `scratch` must last until the run has read them."""
    config = scratch / "settings.toml"
    config.write_text(tomli_w.dumps(settings), encoding="utf-8")
    command = [sys.executable, "-P", "-m", "fedshift", "run", str(config), "--out", str(out), "--end-with-input"]
    return subprocess.Popen([*command, "--resume"] if resume else command, stdin=subprocess.PIPE, text=True, **streams)


def stop_run(process: subprocess.Popen[str]) -> None:
    """The run marks its folder as stopped, and ends all that it started."""
    if process.poll() is None:
        process.terminate()
    process.wait()
    if process.stdin:
        process.stdin.close()
