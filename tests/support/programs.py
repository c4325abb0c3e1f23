"""The programs that some tests need. Such a test skips and says what is missing; in CI it fails instead."""

import os
import shutil
import subprocess
from functools import cache

import pytest


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {what}")


def works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


@cache
def compose_command():
    """Version 2 or later, as Docker's plug-in or by itself. Version 1 cannot print a file as JSON."""
    for words in (["docker", "compose"], ["docker-compose"]):
        if works(*words, "version") and not subprocess.check_output([*words, "version", "--short"]).startswith(b"1."):
            return words
    return None


def need_compose():
    if compose_command() is None:
        missing("Docker Compose 2, as `docker compose` or `docker-compose`; Debian 12's package is version 1")


def need_nginx():
    if not (works("nginx", "-v") or works("/usr/sbin/nginx", "-v")):
        missing("nginx")


def need_dcmtk():
    if not works("dcmj2pnm", "--version"):
        missing("DCMTK")


def need_git():
    if not works("git", "--version"):
        missing("git")


def need_docker(image):
    if not works("docker", "info"):
        missing("a running Docker engine")
    if not works("docker", "compose", "version"):
        missing("Docker's Compose plug-in, version 2")
    if not works("docker", "image", "inspect", image):
        missing(f"the image {image}, which `make image` builds")
