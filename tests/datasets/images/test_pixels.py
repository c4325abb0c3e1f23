"""Deep images, volumes and the aspect ratio."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

from fedshift.common.config.reading import Reading
from fedshift.datasets.images.decode import decode, decode_each
from fedshift.datasets.reading.objects import as_png
from fedshift.model.predict import Predictor
from tests.support.inputs import picture

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
GREY = picture("grey")


def deep(path, values, rule=3, **options):
    Image.fromarray(np.asarray(values, np.uint16)).save(path, **options)
    return decode(path, len(values), Reading(pixel_rule=rule))[..., 0]


RAMP = np.arange(400).reshape(20, 20)  # Its first percentile is 4, and its last 395.
STRETCHED = (255 * (RAMP - 4) / 391).clip(0, 255)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("ending", ["png", "tif", "pgm"])
def test_a_stored_models_rule_gives_the_pixels_that_it_always_did(tmp_path, bits, ending):
    values = GREY.astype(np.uint16) << (bits - 8)
    assert (deep(tmp_path / f"a.{ending}", values, rule=2) == GREY).all()
    assert (deep(tmp_path / f"a.{ending}", values, rule=1) == GREY >> (16 - bits)).all()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (2, 0), (3, 0), (10, 0), (160, 0), (1, 32768)])
@pytest.mark.parametrize("ending", ["png", "tif", "pgm"])
def test_every_range_gives_the_same_picture(tmp_path, ending, scale, offset):
    assert deep(tmp_path / f"a.{ending}", RAMP * scale + offset) == pytest.approx(STRETCHED, abs=0.51)


@pytest.mark.parametrize("marker", [1023, 1024, 65535])
def test_a_white_marker_and_a_dead_pixel_move_no_other(tmp_path, marker):
    values = RAMP + 500
    values[-1, -4:] = marker
    values[0, 0] = 0
    assert deep(tmp_path / "a.png", values) == pytest.approx(STRETCHED, abs=0.51)


def test_a_few_spots_on_an_even_ground_stay_visible_and_a_blank_is_black(tmp_path):
    values = np.full((20, 20), 100)
    assert not deep(tmp_path / "blank.png", values).any()
    values[3, 3:5] = 600, 1100
    assert deep(tmp_path / "spots.png", values)[3, 2:5].tolist() == [0, 128, 255]


def test_a_tiff_whose_zero_is_white_is_no_negative(tmp_path):
    deep(path := tmp_path / "a.tif", 399 - RAMP)
    content = path.read_bytes()
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    assert content.count(black_is_zero) == 1
    path.write_bytes(content.replace(black_is_zero, struct.pack("<HHIH", 262, 3, 1, 0)))
    (tmp_path / "from-python.png").write_bytes(as_png(Image.open(path)))
    for file in (path, tmp_path / "from-python.png"):
        assert decode(file, 20)[..., 0] == pytest.approx(STRETCHED, abs=0.51)


@pytest.mark.parametrize(
    "form", [lambda values: values, lambda values: Image.frombytes("I;16B", (20, 20), values.tobytes())]
)
def test_big_endian_pixels_from_python_give_the_picture(tmp_path, form):
    (tmp_path / "a.png").write_bytes(as_png(form((10 * RAMP).astype(">u2"))))
    assert decode(tmp_path / "a.png", 20)[..., 0] == pytest.approx(STRETCHED, abs=0.51)


def test_twelve_bit_colour_keeps_its_contrast(tmp_path):
    colour = np.dstack([picture(name) for name in "rgb"])
    lines = b"".join(b"\0" + line.tobytes() for line in (colour.astype(int) << 4).astype(">u2"))
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)), (b"IDAT", zlib.compress(lines)), (b"IEND", b"")]
    body = b"".join(len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert (decode(tmp_path / "a.png", 8, Reading(pixel_rule=2)) == colour).all()
    assert decode(tmp_path / "a.png", 8) == pytest.approx(colour, abs=8)


def test_volumes_are_refused_by_name_and_a_thumbnail_page_is_none(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    page.save(tmp_path / "pyramid.tif", save_all=True, append_images=[page.resize((4, 4))])
    (tmp_path / "brain.nii.gz").write_bytes(b"\x1f\x8b")
    volumes = [
        SAMPLES / "rtdose.dcm",
        SAMPLES / "examples_ybr_color.dcm",
        tmp_path / "stack.tif",
        tmp_path / "brain.nii.gz",
    ]
    assert all("volume" in reason for reason in decode_each(volumes, 8))
    assert "without an image" in next(decode_each([SAMPLES / "rtplan.dcm"], 8))
    assert (decode(tmp_path / "pyramid.tif", 8) == GREY[..., None]).all()


def test_the_aspect_ratio_can_be_kept_and_the_model_remembers(tmp_path, run):
    wide = np.full((4, 8), 200, np.uint8)
    wide[:, :1] = 90
    Image.fromarray(wide).save(path := tmp_path / "wide.png")
    assert (decode(path, 8, Reading(fit="pad"))[..., 0] == np.pad(wide, ((2, 2), (0, 0)))).all()
    assert (decode(path, 4, Reading(fit="crop")) == 200).all()
    Image.fromarray(decode(path, 16, Reading(fit="pad"))).save(padded := tmp_path / "padded.png")
    first, second = Predictor(run(settings={"fit": "pad"}).folder).probabilities([path, padded], batch_size=1)
    assert (first == second).all()
