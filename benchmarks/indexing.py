"""Time to list 100,000 images, as folders and from a manifest, and to agree on the classes of 30 sites.

Usage: python benchmarks/indexing.py
"""

import random
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedshift.common.classes import agree_on_classes
from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.datasets.reading.dataset import read_dataset
from fedshift.strategies import find_method

IMAGES, SITES, CLASSES = 100_000, 30, 345


def write_images(root: Path) -> Path:
    """Empty files, since listing opens none. It returns their manifest."""
    rows = ["path,label,domain"]
    for number in range(IMAGES):
        domain, label = f"domain-{number % 4}", f"class-{number // 4 % 50}"
        path = root / "images" / domain / label / f"{number:07d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        rows.append(f"{path.relative_to(root)},{label},{domain}")
    (root / "list.csv").write_text("\n".join(rows))
    return root / "list.csv"


def show(name: str, action: Callable[[], object]) -> None:
    print(f"{name:<30}{min(timeit.repeat(action, number=1, repeat=5)):.3f} s", flush=True)


def main() -> None:
    settings = resolve(Request([]), find_method).settings
    with tempfile.TemporaryDirectory() as scratch:
        manifest = write_images(Path(scratch))
        show("folders", partial(read_dataset, Path(scratch, "images"), settings))
        show("manifest", partial(read_dataset, manifest, settings))
    rng = random.Random(0)
    names = ["".join(rng.choices("abcdefghijklmnop", k=9)) for _ in range(CLASSES)]
    for kind, count in (("equal", CLASSES), ("different", CLASSES // 2)):
        held = {f"site-{site}": rng.sample(names, count) for site in range(SITES)}
        show(f"sites with {kind} classes", partial(agree_on_classes, held, None, settings))


if __name__ == "__main__":
    main()
