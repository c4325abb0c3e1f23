"""A cine loop or a stack is a few frames of one group."""

import csv
from collections import defaultdict

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset

from fedshift.common.errors import UserError
from fedshift.datasets.images.decode import decode
from fedshift.datasets.images.frames import frames_of
from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from fedshift.model.adapt import adapt
from fedshift.model.predict import Predictor
from tests.support.dicom_files import SAMPLES, save_scan
from tests.support.helpers import configure, short_settings
from tests.support.inputs import CLASSES, cli, corpus, picture

RIDGE = {"backbone": "random-conv", "scenario": "cross-silo"}


def film(name, length):
    return np.stack([picture((name, frame)) for frame in range(length)])


@pytest.fixture
def loops(tmp_path):
    for number in range(10):
        save_scan(tmp_path / f"loops/{CLASSES[number % 2]}/{number}.dcm", film(number, 8))
    return tmp_path / "loops"


@pytest.mark.parametrize(
    ("length", "wanted", "read"), [(8, 4, [2, 4, 6, 8]), (30, 3, [6, 16, 26]), (2, 4, [1, 2]), (9, 1, [5])]
)
def test_the_middle_frames_of_equal_parts_are_read(tmp_path, length, wanted, read):
    save_scan(tmp_path / "a.dcm", frames := film("a", length))
    (paths,) = frames_of([str(tmp_path / "a.dcm")], wanted)
    assert [decode(path, 8)[..., 0].tolist() for path in paths] == [frames[number - 1].tolist() for number in read]


def test_each_frame_of_an_enhanced_stack_has_its_own_window(tmp_path):
    groups = [Dataset(), Dataset()]
    for group, centre in zip(groups, (500, 1500), strict=True):
        group.FrameVOILUTSequence = [window := Dataset()]
        window.WindowCenter, window.WindowWidth = centre, 100
    save_scan(tmp_path / "a.dcm", np.full((2, 8, 8), 1000, np.uint16), PerFrameFunctionalGroupsSequence=groups)
    assert [decode(path, 8).max() for path in frames_of([str(tmp_path / "a.dcm")], 2)[0]] == [255, 0]


def test_a_compressed_ultrasound_loop_is_read():
    path = SAMPLES / "examples_ybr_color.dcm"
    (paths,) = frames_of([str(path)], 3)
    expected = pydicom.dcmread(path).pixel_array[15]
    assert (
        decode(paths[1], 64) == np.asarray(Image.fromarray(expected).resize((64, 64), Image.Resampling.BICUBIC))
    ).all()


@pytest.mark.parametrize("more", [{}, {"group-by": "none", "join-copies": False}])
def test_a_files_frames_stay_on_one_side_and_are_found_again_by_the_listing(loops, tmp_path, more):
    settings = configure(**short_settings("fedavg", {"data": str(loops), **more})).settings
    read = SimulatedData(settings)
    listing = read.listing(deal(read.corpus, settings).population)
    uses = defaultdict(list)
    for row in listing.rows:
        uses[row.path.partition("#")[0]] += row.used_to
    assert sorted(uses.values()) == [["score"] * 4] * 2 + [["train"] * 4] * 8
    assert listing.reopen(loops, settings) is not None


def test_an_edited_loop_is_decoded_anew(loops):
    before = corpus(loops).fingerprint()
    save_scan(loops / "benign/0.dcm", film("another", 8))
    assert corpus(loops).fingerprint() != before


def test_they_can_be_refused(loops):
    with pytest.raises(UserError, match="film of 8 frames"):
        corpus(loops, frames=0)


def test_predict_gives_a_file_one_row_from_the_mean_of_its_frames(run, loops, tmp_path):
    folder = run("fedridge", RIDGE | {"data": str(loops)}).folder
    stills = [tmp_path / f"{frame}.png" for frame in (1, 3, 5, 7)]
    for still in stills:
        Image.fromarray(picture((0, int(still.stem)))).save(still)
    expected = Predictor(folder).logits(stills).mean(0).softmax(0).max().item()
    cli("predict", folder, loops / "benign/0.dcm", stills[0], "--unfamiliar", "--csv", tmp_path / "labels.csv")
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    assert [row["path"] for row in rows] == [str(loops / "benign/0.dcm"), str(stills[0])]
    assert float(rows[0]["confidence"]) == pytest.approx(expected, abs=1e-3)


def test_adapt_labels_each_file_once(run, loops, tmp_path):
    adapt(run("fedridge", RIDGE | {"data": str(loops)}).folder, loops, tmp_path / "new", {})
    rows = csv.DictReader((tmp_path / "new/predictions.csv").read_text().splitlines())
    assert sorted(row["path"] for row in rows) == sorted(map(str, loops.glob("*/*")))
