"""Make the archive of what a release stores, with that release's own code. README.md says how to run it."""

import json
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

import fedshift
from fedshift.common.config.request import gather
from fedshift.common.config.resolve import plan
from fedshift.deploy import bundles
from fedshift.launch.inline import InlineGrid
from fedshift.server_app.observer import Observer
from fedshift.server_app.run import serve
from fedshift.strategies import find_method

ROOT = Path("/tmp/study")  # Stored files name this folder. The tests put their own in its place.
SITES, CLASSES = ("north", "south", "west"), ("bars", "dots", "lines")

TINY = {"backbone-width": 2, "image-size": 8, "augment": "none", "device": "cpu", "threads": 1, "precision": "fp32"}
GRADIENT = TINY | {"backbone": "resnet10", "rounds": 2, "local-epochs": 1, "batch-size": 8}
CLIENTS = {"clients": 2, "clients-per-round": 2, "new-clients": 1, "transition": 1.0}
REFFIL = GRADIENT | CLIENTS | {"method": "reffil", "token-width": 4, "domains": "north,south"}
KD3A = GRADIENT | {"method": "kd3a", "target": "west"}
RIDGE = TINY | {"method": "fedridge", "image-size": 16, "backbone-width": 4}
PRIVATE = {"secure-aggregation": True, "epsilon": 8}
SIMULATED = {"engine": "inline", "data": str(ROOT / "images")}
DEPLOYED = {"engine": "deployment", "sites": list(SITES)}


def draw_images():
    """Noisy patterns in each site's own colour, as folders and in a manifest that gives each patient two."""
    rng = np.random.default_rng(0)
    y, x = np.indices((8, 8))
    patterns = dict(zip(CLASSES, (x % 4 < 2, (x + y) % 2, y % 4 < 2), strict=True))
    rows = ["path,label,domain,patient"]
    for colour, site in enumerate(SITES):
        for label, pattern in patterns.items():
            (ROOT / "images" / site / label).mkdir(parents=True)
            for number in range(8):
                pixels = 100 * pattern[..., None] + 50 * np.eye(3)[colour] + rng.integers(100, size=(8, 8, 3))
                path = f"images/{site}/{label}/{number}.png"
                Image.fromarray(pixels.astype(np.uint8)).save(ROOT / path)
                rows.append(f"{path},{label},{site},{site}-{label}-{number // 2}")
    (ROOT / "patients.csv").write_text("\n".join(rows))


def site_config(site):
    return {"site": site, "data": str(ROOT / "images" / site), "state": str(ROOT / "state" / site), "threads": 1}


def run(name, settings, stop_in=None, config_of=site_config):
    """A run that is to stop does so in that round, after one client has done its work."""

    def intercept(message, reply):
        if stop_in and message.content["config"].get("server-round") == stop_in:
            raise KeyboardInterrupt
        return reply

    nodes = {2: {}}
    if settings["engine"] == "deployment":
        nodes = {node: config_of(site) for node, site in enumerate(SITES, 2)}
    with suppress(KeyboardInterrupt):
        serve(InlineGrid(nodes, intercept), plan(gather(None, settings, ROOT / name, False), find_method), Observer())


def finished_and_stopped(name, settings, stop_in=2):
    run(f"runs/{name}", settings)
    run(f"stopped/{name}", settings, stop_in)


def command(*words):
    subprocess.run([sys.executable, "-P", "-m", "fedshift", *map(str, words)], cwd=ROOT, check=True)


def make_sweep():
    """Its second run has stopped."""
    settings = REFFIL | SIMULATED
    (ROOT / "sweep.toml").write_text(tomli_w.dumps({"format-version": 1, **settings, "grid": {"seed": [0, 1]}}))
    command("sweep", "sweep.toml", "--out", "sweep")
    shutil.move(ROOT / "sweep/seed=1", ROOT / "runs/swept")
    run("sweep/seed=1", settings | {"seed": 1}, stop_in=3)


def make_comparisons():
    """One is whole, and the other has made the first of its two folds."""
    settings = {key: value for key, value in RIDGE.items() if key != "method"} | {"domains": "north,south"}
    words = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    command("compare", "--data", "patients.csv", "--folds", 2, "--out", "comparison", *words)
    command("compare", "--data", "patients.csv", "--folds", 2, "--stop-after", 1, "--out", "half-comparison", *words)


def make_private_runs():
    finished_and_stopped("private", RIDGE | CLIENTS | PRIVATE | SIMULATED | {"min-shard": 0})
    policy = {"secure-aggregation": True, "max-epsilon": 20}
    for site in SITES:
        with (ROOT / "federation/sites" / site / "site.toml").open("a") as file:
            file.write(tomli_w.dumps(policy))

    def with_policy(site):
        return site_config(site) | policy | {"bundle": str(ROOT / "federation/sites" / site)}

    run("runs/deployed-private", RIDGE | PRIVATE | DEPLOYED | {"scenario": "cross-silo"}, config_of=with_policy)


def note_predictions():
    """What each model says of every eighth image."""
    images = sorted((ROOT / "images").rglob("*.png"))[::8]
    found = {}
    for model in sorted([*ROOT.glob("runs/*/model.safetensors"), *ROOT.glob("state/west/runs/*/model.safetensors")]):
        site = ["--site", "south"] if (model.parent / "site-weights").exists() else []
        command("predict", model.parent, *images, *site, "--csv", "labels.csv")
        rows = [line.split(",") for line in (ROOT / "labels.csv").read_text().splitlines()[1:]]
        found[str(model.parent.relative_to(ROOT))] = [[label, float(confidence)] for _, label, confidence in rows]
    (ROOT / "labels.csv").unlink()
    (ROOT / "predictions.json").write_text(json.dumps(found))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(version):
    ROOT.mkdir()
    draw_images()
    bundles.create(ROOT / "federation", "localhost", 8443, SITES)
    finished_and_stopped("gradient", REFFIL | SIMULATED, stop_in=3)
    finished_and_stopped("adaptation", KD3A | SIMULATED)
    finished_and_stopped("closed-form", RIDGE | CLIENTS | SIMULATED)
    finished_and_stopped("deployed", KD3A | DEPLOYED)
    make_sweep()
    if version != "0.1.0":
        silos = GRADIENT | SIMULATED | {"method": "fedbn", "token-width": 4, "data": str(ROOT / "patients.csv")}
        finished_and_stopped("patients", silos)
        command("adapt", "runs/gradient", "--data", "images/west", "--set", "rounds=1", "--out", "runs/adapted")
        command("withdraw", "runs/closed-form", "--domain", "south", "--out", "runs/withdrawn")
        make_comparisons()
        make_private_runs()
    note_predictions()
    with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "w:xz") as archive:
        archive.add(ROOT, ".", filter=without_owner)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    print(f"Using the code in {Path(fedshift.__file__).parent}")
    main(sys.argv[1])
