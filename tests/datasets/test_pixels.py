"""Deep images, DICOM, volumes and the aspect ratio."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

from fedshift.common.config.reading import Reading
from fedshift.datasets.decode import decode, decode_each
from fedshift.predict import Predictor
from tests.support.inputs import corpus, picture, tree

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
GREY = picture("grey")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("ending", ["png", "tif", "pgm"])
def test_every_depth_gives_the_picture_at_full_range(tmp_path, bits, ending):
    Image.fromarray(GREY.astype(np.uint16) << (bits - 8)).save(path := tmp_path / f"a.{ending}")
    assert (decode(path, 8) == GREY[..., None]).all()
    assert (decode(path, 8, Reading(pixel_rule=1)) == GREY[..., None] >> (16 - bits)).all()


def test_twelve_bit_colour_keeps_its_contrast(tmp_path):
    colour = np.dstack([picture(name) for name in "rgb"])
    lines = b"".join(b"\0" + line.tobytes() for line in (colour.astype(int) << 4).astype(">u2"))
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)), (b"IDAT", zlib.compress(lines)), (b"IEND", b"")]
    body = b"".join(len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert (decode(tmp_path / "a.png", 8) == colour).all()


def dicom(path, values, kind="MONOCHROME2", **tags):
    file = pydicom.dcmread(SAMPLES / "MR_small.dcm")
    del file.WindowCenter, file.WindowWidth
    file.set_pixel_data(values, kind, 8 * values.itemsize)
    file.update(tags)
    file.save_as(path)
    return path


def test_rescale_window_and_monochrome1_by_hand(tmp_path):
    """The window is from -100 to 100. Stored 0, 462, 487, 512, 562 and 2000 are -1024, -100, -50, 0, 100 and 2976."""
    values = np.tile(np.array([0, 462, 487, 512, 562, 2000], np.int16), (6, 1))
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": [0.5, 900], "WindowWidth": [201, 10]}
    expected = np.array([0, 0, 64, 127.5, 255, 255])
    assert decode(dicom(tmp_path / "a", values, **tags), 6)[0, :, 0] == pytest.approx(expected, abs=0.5)
    inverted = decode(dicom(tmp_path / "b", values, "MONOCHROME1", **tags), 6)
    assert inverted[0, :, 0] == pytest.approx(255 - expected, abs=0.5)
    assert decode(dicom(tmp_path / "c", values), 6)[0, :, 0].tolist() == [0, 59, 62, 65, 72, 255]


def test_pydicoms_samples_agree_across_their_encodings():
    mr = decode(SAMPLES / "MR_small.dcm", 64)
    raw = pydicom.dcmread(SAMPLES / "MR_small.dcm").pixel_array
    assert mr[..., 0] == pytest.approx(255 * ((raw - 599.5) / 1599 + 0.5).clip(0, 1), abs=0.51)
    for name in ("RLE", "bigendian", "expb", "implicit", "jp2klossless", "padded"):
        assert (decode(SAMPLES / f"MR_small_{name}.dcm", 64) == mr).all()
    for name in ("SC_rgb_rle", "SC_rgb_rle_16bit", "SC_rgb_jpeg_dcmtk", "SC_ybr_full_422_uncompressed"):
        stripes = decode(SAMPLES / f"{name}.dcm", 100)[[5, 25, 45], 50]
        assert stripes == pytest.approx(255 * np.eye(3), abs=6)
    for name in ("CT_small", "693_J2KI", "examples_overlay", "examples_palette", "examples_rgb_color", "image_dfl"):
        image = decode(SAMPLES / f"{name}.dcm", 128)
        assert image.min() < 20 and image.max() > 200 and image.std() > 15


def test_dicom_is_a_class_like_any_other_even_without_an_ending(tmp_path):
    data = tree(tmp_path, "{site}/{label}/{n}.png")
    expected = corpus(data).fingerprint()
    for path in data.glob("*/malignant/*.png"):
        dicom(path.with_suffix(".dcm" if "north" in path.parts else ""), np.asarray(Image.open(path)))
        path.unlink()
    assert corpus(data).fingerprint() == expected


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
