"""DICOM as a viewer shows it: by hand, and against DCMTK's renderer."""

import subprocess

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.dataset import Dataset

from fedshift.common.config.reading import Reading
from fedshift.datasets.images.decode import decode, decode_each
from fedshift.datasets.images.dicom import read_dicom
from tests.support.dicom_files import SAMPLES
from tests.support.inputs import corpus, tree
from tests.support.programs import need_dcmtk

TWELVE_BITS = np.linspace(0, 4095, 256).astype(np.uint16).reshape(16, 16)
SIGNED = TWELVE_BITS.astype(np.int16) - 2048
WINDOW = {"WindowCenter": 1500, "WindowWidth": 2000}
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1024, "RescaleType": "HU"}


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
        assert image.min() < 20
        assert image.max() > 200
        assert image.std() > 15


def test_dicom_is_a_class_like_any_other_even_without_an_ending(tmp_path):
    data = tree(tmp_path, "{site}/{label}/{n}.png")
    expected = corpus(data).fingerprint()
    for path in data.glob("*/malignant/*.png"):
        dicom(path.with_suffix(".dcm" if "north" in path.parts else ""), np.asarray(Image.open(path)))
        path.unlink()
    assert corpus(data).fingerprint() == expected


def sequence(**tags):
    item = Dataset()
    item.update(tags)
    return [item]


def curve(bits, first=0, length=4096, as_words=False):
    """A lookup table of the square root."""
    entries = (np.sqrt(np.linspace(0, 1, length)) * (2**bits - 1)).round().astype("<u2")
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [length, first, bits])
    item.add_new("LUTData", *(("OW", entries.tobytes()) if as_words else ("US", entries.tolist())))
    return [item]


def shown(path):
    return read_dicom(path, 10**8).astype(float)


@pytest.mark.parametrize("rule", [1, 2, 3])
@pytest.mark.parametrize("table", [curve(8), curve(12), curve(16), curve(12, as_words=True)])
def test_a_voi_table_gives_its_curve_for_every_model(tmp_path, table, rule):
    found = decode(dicom(tmp_path / "a", TWELVE_BITS, VOILUTSequence=table), 16, Reading(pixel_rule=rule))
    assert found[..., 0] == pytest.approx(255 * np.sqrt(TWELVE_BITS / 4095), abs=0.6)


@pytest.mark.parametrize(
    ("vr", "padding", "kind"),
    [("SS", [-2000], "MONOCHROME2"), ("US", [63536], "MONOCHROME2"), ("SS", [-1500, -3000], "MONOCHROME1")],
)
def test_padding_is_black_and_does_not_count_in_the_range(tmp_path, vr, padding, kind):
    file = pydicom.dcmread(path := dicom(tmp_path / "a", np.array([[-2000, 100, 200, 600]], np.int16), kind))
    for tag, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=False):
        file.add_new(tag, vr, value)
    file.save_as(path)
    assert shown(path).tolist() == [[0, 0, 51, 255] if kind == "MONOCHROME2" else [0, 255, 204, 0]]


def test_an_enhanced_file_is_shown_as_one_with_the_same_tags_in_its_header(tmp_path):
    shared = sequence(
        PixelValueTransformationSequence=sequence(**RESCALE),
        FrameVOILUTSequence=sequence(WindowCenter=0, WindowWidth=9),
    )
    groups = {"SharedFunctionalGroupsSequence": shared}
    groups["PerFrameFunctionalGroupsSequence"] = sequence(FrameVOILUTSequence=sequence(**WINDOW))
    expected = shown(dicom(tmp_path / "plain", TWELVE_BITS, **RESCALE, **WINDOW))
    assert (shown(dicom(tmp_path / "enhanced", TWELVE_BITS, NumberOfFrames=1, **groups)) == expected).all()
    assert (shown(dicom(tmp_path / "bare", TWELVE_BITS)) != expected).any()


@pytest.mark.parametrize("is_implicit", [True, False])
def test_files_without_a_preamble_are_read_with_or_without_an_ending(tmp_path, is_implicit):
    data = tree(tmp_path, "{site}/{label}/{n}.png")
    expected = corpus(data).fingerprint()
    for path in data.glob("*/malignant/*.png"):
        bare = path.with_suffix(".dcm" if "north" in path.parts else "")
        file = Dataset()
        file.update(pydicom.dcmread(dicom(bare, np.asarray(Image.open(path)))))
        file.save_as(bare, implicit_vr=is_implicit, little_endian=True)
        assert b"DICM" not in bare.read_bytes()
        path.unlink()
    assert corpus(data).fingerprint() == expected


def test_lossless_compressions_give_the_pixels_of_the_uncompressed_file():
    for name, original in {"MR_small_jpeg_ls_lossless": "MR_small", "SC_rgb_jpeg_gdcm": "SC_rgb_rle"}.items():
        assert (shown(SAMPLES / f"{name}.dcm") == shown(SAMPLES / f"{original}.dcm")).all()


def test_a_compression_that_is_not_read_is_named(tmp_path):
    content = (SAMPLES / "SC_rgb_jpeg_gdcm.dcm").read_bytes()
    (tmp_path / "a.dcm").write_bytes(content.replace(b"1.2.840.10008.1.2.4.70", b"1.2.840.10008.1.2.4.55", 1))
    assert "its compression, JPEG Full Progression" in next(decode_each([tmp_path / "a.dcm"], 8))


def rendered(path, tmp_path):
    """By DCMTK, with the file's own table or first window, or else its range."""
    need_dcmtk()
    header = pydicom.dcmread(path)
    is_deep = header.BitsStored > 8 and header.SamplesPerPixel == 1
    voi = (
        ["+Wl", "1"] if "VOILUTSequence" in header else ["+Wi", "1"] if "WindowCenter" in header else ["+Wm"] * is_deep
    )
    program = "dcml2pnm" if "JPEG-LS" in header.file_meta.TransferSyntaxUID.name else "dcmj2pnm"
    subprocess.run([program, "--no-overlays", *voi, path, tmp_path / "rendered.pnm"], check=True)
    return np.asarray(Image.open(tmp_path / "rendered.pnm"))


GENERATED = {
    "range": (SIGNED, {}),
    "negative slope": (TWELVE_BITS, {"RescaleSlope": -1, "RescaleIntercept": 4095}),
    "window": (TWELVE_BITS, RESCALE | WINDOW),
    "sigmoid": (TWELVE_BITS, WINDOW | {"VOILUTFunction": "SIGMOID"}),
    "voi table": (TWELVE_BITS, {"VOILUTSequence": curve(12)}),
    "short voi table": (TWELVE_BITS, {"VOILUTSequence": curve(8, first=1000, length=2000)}),
    "signed voi table": (SIGNED, {"VOILUTSequence": curve(16, first=-2048)}),
    "rescale and voi table": (TWELVE_BITS, RESCALE | {"VOILUTSequence": curve(12, first=-1024)}),
    "modality table": (TWELVE_BITS, {"ModalityLUTSequence": curve(12)}),
    "modality table and window": (TWELVE_BITS, {"ModalityLUTSequence": curve(12)} | WINDOW),
    "inverse": (TWELVE_BITS, WINDOW | {"PresentationLUTShape": "INVERSE"}),
    "monochrome1": (TWELVE_BITS, WINDOW | {"kind": "MONOCHROME1"}),
    "monochrome1 that says so twice": (
        TWELVE_BITS,
        WINDOW | {"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
    ),
    "presentation table": (TWELVE_BITS, WINDOW | {"PresentationLUTSequence": curve(12)}),
}


@pytest.mark.system
@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_shown_as_dcmtk_shows_them(tmp_path, name):
    values, tags = GENERATED[name]
    path = dicom(tmp_path / "a.dcm", values, **tags)
    np.testing.assert_allclose(shown(path), rendered(path, tmp_path), atol=1.5)


@pytest.mark.system
@pytest.mark.parametrize(
    "command", ["dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpeg +ee +bt", "dcmcjpls", "dcmcjpls +en", "dcmcrle"]
)
def test_what_dcmtk_compresses_is_shown_as_it_shows_it(tmp_path, command):
    need_dcmtk()
    original = dicom(tmp_path / "a.dcm", TWELVE_BITS, BitsStored=12, HighBit=11, **WINDOW)
    subprocess.run([*command.split(), original, path := tmp_path / "compressed.dcm"], check=True)
    np.testing.assert_allclose(shown(path), rendered(path, tmp_path), atol=1.5)


@pytest.mark.system
@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "MR_small", "MR_small_bigendian", "MR_small_jpeg_ls_lossless", "examples_overlay", "image_dfl"),
        *("JPGExtended", "JPEGLSNearLossless_08", "JPEGLSNearLossless_16", "SC_rgb_jls_lossy_line"),
        *("SC_rgb_jls_lossy_sample", "SC_rgb_jpeg_gdcm", "SC_rgb_rle", "examples_palette", "examples_rgb_color"),
    ],
)
def test_pydicoms_samples_are_shown_as_dcmtk_shows_them(tmp_path, name):
    np.testing.assert_allclose(shown(SAMPLES / f"{name}.dcm"), rendered(SAMPLES / f"{name}.dcm", tmp_path), atol=1.5)


@pytest.mark.parametrize("name", ["vlut_04", "mlut_18"])
def test_test_patterns_with_tables_are_shown_as_dcmtk_shows_them(real_data, tmp_path, name):
    path = real_data / f"native-samples/dicom/{name}.dcm"
    np.testing.assert_allclose(shown(path), rendered(path, tmp_path), atol=1.5)
