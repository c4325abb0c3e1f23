"""Small collections of images, laid out as people keep them."""

import itertools
import zlib

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.datasets.partition.simulated_data import SimulatedData
from tests.support.helpers import configure, short_settings

SITES, CLASSES = ("north", "south"), ("benign", "malignant")


def picture(name):
    """Noise that depends on the name alone."""
    return np.random.default_rng(zlib.crc32(str(name).encode(errors="replace"))).integers(
        256, size=(8, 8), dtype=np.uint8
    )


def put(root, *names, dtype=np.uint8):
    """Image files under these names, whatever their endings say."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(name).astype(dtype)).save(root / name, "PNG")
    return root


def tree(root, pattern, count=6, **more):
    """`pattern` may use {site}, {label}, {kind} (the label's number) and {n}."""
    cells = [(site, kind, n) for site in SITES for kind in range(2) for n in range(count)]
    return put(
        root, *{pattern.format(site=site, kind=kind, label=CLASSES[kind], n=n) for site, kind, n in cells}, **more
    )


def lesions(root, count, sites=("clinic",), signal=0):
    """A manifest with three photographs of each lesion at each site. Malignant ones are brighter by `signal`."""
    rng, rows = np.random.default_rng(0), ["path,label,domain,lesion_id"]
    for site, lesion in itertools.product(sites, range(count)):
        look = Image.fromarray(rng.integers(0, 200, (6, 6), dtype=np.uint8)).resize((48, 48), Image.Resampling.BICUBIC)
        for shot in range(3):
            pixels = np.asarray(look) + signal * (lesion % 2) + rng.normal(0, 4, (48, 48))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{site}-{lesion}-{shot}.png")
            rows.append(f"{site}-{lesion}-{shot}.png,{CLASSES[lesion % 2]},{site},L{lesion}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root / "labels.csv"


def corpus(data, method="finetune", **settings):
    config = configure(**short_settings(method, {"data": str(data), **settings}))
    return SimulatedData(config.settings).corpus


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
