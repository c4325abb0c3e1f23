"""The demo: scikit-learn's 1,797 handwritten digits, dealt out to four domains that are derived from them.

The digits are real (E. Alpaydin and C. Kaynak, UCI "Optical Recognition of Handwritten Digits"); the looks
of the domains are made here. No digit appears in two domains.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from fedshift.common.config.catalogue import CATALOGUE
from fedshift.common.storage.cache import cached_folder

_SIDE = 16


def demo_folder() -> Path:
    """The demo's `<domain>/<class>/<source index>.png` folders."""
    return cached_folder("demo-1", "digits", _write)


def _write(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    domains = CATALOGUE["demo"].domains
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(len(digits.target))
    for turn, index in enumerate(shuffled[np.argsort(digits.target[shuffled], kind="stable")]):
        domain = domains[turn % len(domains)]
        path = folder / domain / str(digits.target[index]) / f"{index:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(_derive(domain, digits.images[index] / 16, rng)).save(path)


def _derive(domain: str, digit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    image = Image.fromarray(digit.astype(np.float32)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    if domain == "slanted":
        image = image.rotate(rng.uniform(-25, -10), Image.Resampling.BILINEAR)
    ink = np.asarray(image).clip(0, 1)[..., None].repeat(3, axis=2)
    if domain == "tinted":
        ink = ink * rng.uniform(0.6, 1.0, 3) + (1 - ink) * rng.uniform(0.0, 0.4, 3)
    elif domain == "grainy":
        ink = 0.2 + 0.6 * ink + rng.normal(0, 0.15, ink.shape)
    return (ink.clip(0, 1) * 255).round().astype(np.uint8)
