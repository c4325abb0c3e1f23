"""Copies and near copies stay on one side of every split."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from fedshift.datasets.patients.copies import near_copies
from tests.support.helpers import configure, short_settings
from tests.support.inputs import CLASSES

COPIERS = {
    "the same file": lambda original, copy: shutil.copy(original, copy),
    "compressed": lambda original, copy: Image.open(original).save(copy, "JPEG", quality=70),
    "resized": lambda original, copy: Image.open(original).resize((96, 80)).save(copy),
    "darker": lambda original, copy: ImageEnhance.Brightness(Image.open(original)).enhance(0.8).save(copy),
}


def looks(count, side):
    coarse = np.random.default_rng(0).integers(256, size=(count, 6, 6, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(each).resize((side, side), Image.Resampling.BICUBIC) for each in coarse])


def with_copies(root, copier):
    for number, look in enumerate(looks(20, 48)):
        (folder := root / CLASSES[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(look).save(folder / f"{number:02d}-a.png")
        copier(folder / f"{number:02d}-a.png", folder / f"{number:02d}-b.png")
    return root


def originals_by_use(data, **more):
    settings = configure(**short_settings("fedavg", {"data": str(data), **more})).settings
    read = SimulatedData(settings)
    rows = read.listing(deal(read.corpus, settings).population).rows
    return [{row.path[-8:-6] for row in rows if row.used_to == [use]} for use in ("train", "score", "calibrate")]


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("more", [{"calibration": 0.2}, {"folds": 3}], ids=str)
def test_no_picture_is_on_two_sides(tmp_path, copier, more):
    sides = originals_by_use(with_copies(tmp_path, COPIERS[copier]), **more)
    assert sides[1]
    assert sum(map(len, sides)) == 20


def test_without_the_rule_these_copies_are_parted(tmp_path):
    train, scored, _ = originals_by_use(with_copies(tmp_path, COPIERS["compressed"]), **{"join-copies": False})
    assert train & scored


def test_the_split_does_not_depend_on_the_size_of_the_images(tmp_path):
    data = with_copies(tmp_path, COPIERS["resized"])
    assert originals_by_use(data, **{"image-size": 16}) == originals_by_use(data, **{"image-size": 40, "fit": "pad"})


def test_exact_copies_join_the_patients_that_they_are_filed_under(tmp_path):
    rows = [f"{path},{path.parent.name},P{n}" for n, path in enumerate(with_copies(tmp_path, shutil.copy).glob("*/*"))]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,patient", *rows]))
    assert sum(map(len, originals_by_use(tmp_path / "list.csv"))) == 20


def noisy(images, seed):
    return (images + np.random.default_rng(seed).normal(0, 5, images.shape)).clip(0, 255).astype(np.uint8)


def test_hashing_finds_every_planted_pair_and_no_other():
    originals = looks(1500, 32)
    pairs = near_copies(np.concatenate([originals, noisy(originals[:200], 1)]), np.arange(1700))
    assert sorted(pairs.T.tolist()) == [[row, 1500 + row] for row in range(200)]


def test_a_look_that_many_images_share_makes_no_copies():
    alike = noisy(looks(1, 32).repeat(60, axis=0), 1)
    assert near_copies(alike, np.arange(60)).size == 0
    assert near_copies(alike[:4], np.arange(4)).size > 0
