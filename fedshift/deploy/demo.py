"""The bundles and images of the demo federation in docker-compose.yml."""

import shutil
from pathlib import Path

from fedshift.datasets.demo import demo_folder
from fedshift.deploy.bundles import PORT, SERVER_FILE, SITE_FILE, create

SITES = {"site-a": ("plain", "slanted"), "site-b": ("tinted",), "site-c": ("grainy",)}


def prepare_demo(folder: Path, host: str) -> None:
    """It runs at every start, and keeps what an earlier one made."""
    if (folder / "server" / SERVER_FILE).exists():
        return
    create(folder, host, PORT, list(SITES))
    for site, domains in SITES.items():
        with (folder / "sites" / site / SITE_FILE).open("a") as file:
            file.write("threads = 1 # The demo's sites share one machine.\n")
        for domain in domains:
            shutil.copytree(demo_folder() / domain, folder / "data" / site / domain)
