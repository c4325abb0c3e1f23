"""The bundles and images of the demo federation in docker-compose.yml."""

import shutil
from pathlib import Path

from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.deploy.operator.bundles import PORT, SITE_FILE, create

SITES = {"site-a": ("plain", "slanted"), "site-b": ("tinted",), "site-c": ("grainy",)}
_BEGUN = "demo-is-begun"


def prepare_demo(folder: Path, host: str) -> None:
    """It runs at every start, and keeps what an earlier one made."""
    if (done := folder / "server" / "demo-is-ready").exists():
        return
    if (folder / "server" / _BEGUN).exists():  # An earlier start was interrupted.
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            path.unlink()
    images = demo_folder()
    create(folder, host, PORT, list(SITES))
    (folder / "server" / _BEGUN).touch()
    for site, domains in SITES.items():
        with (folder / "sites" / site / SITE_FILE).open("a") as file:
            file.write("threads = 1 # The demo's sites share one machine.\n")
        for domain in domains:
            shutil.copytree(images / domain, folder / "data" / site / domain, dirs_exist_ok=True)
    done.touch()
