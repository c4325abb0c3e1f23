"""One study, written in many ordinary forms, is always read as the same study."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedshift.common.config.reading import Reading
from fedshift.datasets.partition.simulated_data import SimulatedData, deal
from fedshift.datasets.reading.objects import manifest_of
from tests.support.dicom_files import save_scan
from tests.support.helpers import configure, short_settings
from tests.support.inputs import CLASSES, SITES, picture

NAMES = {
    "path": ["path", "File Name", "image"],
    "label": ["label", "Diagnosis", "dx", "target"],
    "site": ["domain", "Hospital", "centre_id"],
    "patient": ["group", "Patient ID", "MRN", "subject"],
    "age": ["age", "Patient Age"],
}
HEADERS = st.tuples(*(st.sampled_from([(role, name) for name in names]) for role, names in NAMES.items()))
PATIENTS = st.lists(st.tuples(st.sampled_from(CLASSES), st.integers(1, 3)), min_size=3, max_size=6)


@dataclass
class Photo:
    site: str
    label: str
    patient: str
    path: str
    age: int = 50

    @property
    def pixels(self):
        return picture(self.path)

    def png(self):
        Image.fromarray(self.pixels).save(content := io.BytesIO(), "PNG")
        return content.getvalue()


def photos_of(patients):
    patients = [*patients, *((label, 2) for label in CLASSES)]
    return [
        Photo(site, label, f"mrn{place}{number}", f"{site}/{label}/{place}{number}{view}.png")
        for place, site in enumerate(SITES)
        for number, (label, views) in enumerate(patients)
        for view in range(views)
    ]


def save_all(root, photos, name=lambda photo: photo.path):
    for photo in photos:
        (root / name(photo)).parent.mkdir(parents=True, exist_ok=True)
        (root / name(photo)).write_bytes(photo.png())
    return root


def lines(photos, header):
    return [[name for _, name in header], *([getattr(photo, role) for role, _ in header] for photo in photos)]


def as_csv(root, photos, header):
    with (save_all(root, photos) / "study.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines(photos, header))
    return root / "study.csv"


def as_folders_with_a_table(root, photos, header):
    return as_csv(root, photos, header).parent


def as_folders_of_patients(root, photos, header):
    return save_all(root, photos, lambda photo: f"{photo.site}/{photo.label}/{photo.patient}/{photo.path[-7:]}")


def as_workbook(root, photos, header):
    book = openpyxl.Workbook()
    for line in lines(photos, header):
        book.active.append(line)
    book.save(save_all(root, photos) / "study.xlsx")
    return root / "study.xlsx"


def as_parquet_of_paths(root, photos, header):
    columns = {name: [getattr(photo, role) for photo in photos] for role, name in header}
    pq.write_table(pa.table(columns), save_all(root, photos) / "study.parquet")
    return root / "study.parquet"


def as_parquet_of_images(root, photos, header):
    columns = {
        name: [photo.png() if role == "path" else getattr(photo, role) for photo in photos] for role, name in header
    }
    pq.write_table(pa.table(columns), root / "study.parquet")
    return root / "study.parquet"


def as_dicom(root, photos, header):
    for photo in photos:
        save_scan((root / photo.path).with_suffix(".dcm"), photo.pixels, PatientID=photo.patient)
    return root


def as_objects(root, photos, header):
    def item(photo):
        return {"image": photo.pixels} | {name: getattr(photo, role) for role, name in header if role != "path"}

    return manifest_of({site: [item(photo) for photo in photos if photo.site == site] for site in SITES}, Reading())


def as_read(data):
    """Each image's site, label, patient and use, by its content."""
    chosen = configure(**short_settings("fedavg", {"data": str(data)})).settings
    read = SimulatedData(chosen)
    rows = read.listing(deal(read.corpus, chosen).population).rows
    return {row.pixels: (row.domain, row.label, row.group, *row.used_to) for row in rows}


FORMS = [
    *(as_csv, as_workbook, as_parquet_of_paths, as_parquet_of_images),
    *(as_folders_with_a_table, as_folders_of_patients, as_dicom, as_objects),
]


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=5)
@given(PATIENTS, HEADERS.flatmap(st.permutations), st.integers(0, 9))
def test_each_form_gives_the_same_labels_patients_and_split(tmp_path_factory, form, patients, header, seed):
    photos = photos_of(patients)
    plain = as_read(
        as_csv(tmp_path_factory.mktemp("plain"), photos, [(role, names[0]) for role, names in NAMES.items()])
    )
    shuffled = [photos[place] for place in np.random.default_rng(seed).permutation(len(photos))]
    found = as_read(form(tmp_path_factory.mktemp("form"), shuffled, header))
    assert found == plain
    assert sorted(row[:3] for row in found.values()) == sorted((each.site, each.label, each.patient) for each in photos)
    sides = defaultdict(set)
    for _, _, patient, use in found.values():
        sides[patient].add(use)
    assert {*map(frozenset, sides.values())} == {frozenset({"train"}), frozenset({"score"})}
