"""`predict --explain` finds what gives the class away, and writes only its own files."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fedshift.common.errors import UserError
from fedshift.model.explain import Explainer, MapFolder
from fedshift.model.predict import Predictor
from tests.support.inputs import cli

SIDE, MARK = 48, 7
RIDGE = {"backbone": "random-conv", "min-shard": 0, "domains": "plain"}


def draw(file, random, place=None):
    """Grey noise, with a yellow cross whose corner is at that place."""
    pixels = random.integers(60, 120, (SIDE, SIDE, 1), np.uint8).repeat(3, 2)
    if place is not None:
        top, left = place
        pixels[top + 2 : top + 5, left : left + MARK] = pixels[top : top + MARK, left + 2 : left + 5] = 255, 255, 0
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)
    return file


@pytest.mark.parametrize(
    ("method", "settings"),
    [("fedridge", {"backbone": "random-conv", "backbone-width": 32}), ("fedavg", {"rounds": 3, "local-epochs": 4})],
)
def test_the_map_finds_a_planted_marker(run, tmp_path, method, settings):
    random = np.random.default_rng(0)
    for site in "ab":
        for number in range(20):
            draw(tmp_path / f"data/{site}/clear/{number}.png", random)
            draw(tmp_path / f"data/{site}/marked/{number}.png", random, random.integers(SIDE - MARK, size=2))
    shared = {"data": str(tmp_path / "data"), "image-size": SIDE, "scenario": "cross-silo", "join-copies": False}
    predictor = Predictor(run(method, shared | settings).folder, "cpu")
    for place in [(5, 33), (34, 6), (20, 20), (36, 30)]:
        file = draw(tmp_path / "new.png", random, place)
        assert predictor.predict([file])[0].label == "marked"
        effects, _ = Explainer(predictor).explain(file, "marked")
        peak = np.argwhere(effects == effects.max()).mean(0)
        assert np.abs(peak - place - MARK // 2).max() <= 5


def test_each_image_gets_a_map_and_no_other_file_is_replaced(run, digits, tmp_path):
    folder = run("fedridge", RIDGE | {"backbone-width": 8}).folder
    for name, source in zip("ab", sorted((digits / "plain/0").iterdir()), strict=False):
        (tmp_path / "in" / name).mkdir(parents=True)
        shutil.copy(source, tmp_path / "in" / name / "$one name$.png")
    words = "predict", folder, tmp_path / "in", "--explain", tmp_path / "maps"
    for _ in range(2):
        assert "Wrote 2 maps" in cli(*words).stderr
    first, second = (tmp_path / "maps").iterdir()
    assert first.read_bytes() != second.read_bytes()

    first.rename(tmp_path / "outside.png")
    first.symlink_to(tmp_path / "outside.png")
    assert "is a link" in cli(*words).stderr
    first.unlink()
    first.write_text("mine")
    assert "not an earlier output" in cli(*words).stderr
    assert first.read_text() == "mine"


def test_maps_are_kept_out_of_the_images_folder(tmp_path):
    with pytest.raises(UserError, match="taken for images"):
        MapFolder(tmp_path / "maps", [tmp_path])
