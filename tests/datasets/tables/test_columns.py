"""Every kind of table is judged by the same rules, and no setting is ignored."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.datasets.reading.dataset import read_dataset
from fedshift.datasets.tables.columns import Column, choose_columns
from tests.support.inputs import put, tree

ROWS = range(72)
PATIENT = [n // 2 for n in ROWS]
ILL = [patient % 2 for patient in PATIENT]


def choice(columns, **settings):
    table = {"path": [f"{n}.png" for n in ROWS]} | columns
    table = [Column(name, list(map(str, values))) for name, values in table.items() if values is not None]
    return {role: column.name for role, column in choose_columns(table, Reading(**settings)).settled("t.csv").items()}


@pytest.mark.parametrize("name", ["mrn", "pid", "patient_no", "Case", "Subject ID", "participant_id", "PatientName"])
def test_the_patients_column_under_its_usual_names(name):
    assert choice({"label": ILL, name: PATIENT})["group"] == name


@pytest.mark.parametrize(
    "ids",
    [
        [4400100 + patient for patient in PATIENT],
        [f"K-{n // 3:03d}" for n in ROWS],
        PATIENT,
        ["".join(chr(97 + int(digit)) for digit in str(patient)) for patient in PATIENT],
    ],
    ids=["long numbers", "codes whose labels vary", "small numbers", "names"],
)
def test_repeating_ids_under_any_other_name_are_asked_about(ids):
    with pytest.raises(UserError, match=r"(?s)'fallnummer' holds ids that repeat.*group-by=fallnummer.*group-by=none"):
        choice({"label": ILL, "fallnummer": ids})
    assert choice({"label": ILL, "fallnummer": ids}, group_by="fallnummer")["group"] == "fallnummer"
    assert "group" not in choice({"label": ILL, "fallnummer": ids}, group_by="unknown")


def test_other_facts_about_a_patient_are_not_taken_for_ids():
    draw = np.random.default_rng(0).integers
    facts = {"patient_age": draw(40, 65, 72), "year": draw(2005, 2025, 72), "sex": draw(0, 2, 72), "row": ROWS}
    assert choice({"label": ILL, "date": 20240100 + draw(1, 20, 72), **facts}) == {"path": "path", "label": "label"}


def test_a_column_that_is_the_label_is_not_the_group_too():
    assert choice({"Subject ID": PATIENT, "Group": ILL}, label_column="Group")["group"] == "Subject ID"
    assert "group" not in choice({"Group": ILL}, label_column="Group")
    assert "group" not in choice({"label": ILL, "Group": [("control", "case")[ill] for ill in ILL]})


@pytest.mark.parametrize(
    ("group", "winner"),
    [([patient % 3 for patient in PATIENT], "patient"), (ROWS, "patient"), ([max(p, 3) for p in PATIENT], "group")],
    ids=["a trial's arms", "finer than patients", "patients, a few of them joined"],
)
def test_a_vague_name_yields_to_the_patients_unless_it_only_joins_a_few(group, winner):
    assert choice({"label": ILL, "group": group, "patient": PATIENT})["group"] == winner


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (
            {"diagnosis": [("unknown", "nevus", "melanoma")[n % 3] for n in ROWS], "target": ILL},
            {},
            r"(?s)diagnosis or target may be the label.*label-column=diagnosis  has 3 .*nevus.*label-column=target",
        ),
        ({"label": ILL, "site": [n % 2 for n in ROWS], "hospital": [n % 3 for n in ROWS]}, {}, "may be the domain"),
        ({"label": ILL, "patient": PATIENT, "subject": [n // 3 for n in ROWS]}, {}, "patient or subject may be"),
        ({"dx": ILL}, {"label_column": "dx", "group_by": "dx"}, "No column has two roles"),
        ({"dx": ILL}, {"label_column": "dx", "domain_column": "dx"}, "No column has two roles"),
    ],
)
def test_a_doubt_is_shown_with_the_setting_that_ends_it(columns, settings, message):
    with pytest.raises(UserError, match=message):
        choice(columns, **settings)


def test_a_class_and_its_number_leave_no_doubt():
    assert choice({"target": ILL, "dx": [("benign", "malignant")[ill] for ill in ILL]})["label"] == "dx"


def test_file_names_show_the_column_of_paths():
    assert choice({"path": None, "id": ROWS, "bild": [f"{n}.jpg" for n in ROWS], "label": ILL})["path"] == "bild"


def manifest(root, rows, header=("path", "label")):
    with (root / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return root / "table.csv"


def labels_of(data, **settings):
    return [item.label for items in read_dataset(data, Reading(**settings)).domains.values() for item in items]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        *((label, "several labels") for label in ("mass|nodule", "mass; nodule", "nodule+mass", "['mass', 'cyst']")),
        *((label, "stand for no label") for label in ("NA", "#N/A", "?")),
        ("mass.", "another class than 'mass'"),
    ],
)
def test_a_label_that_is_probably_no_class_stops_the_reading_until_a_setting_decides(tmp_path, odd, message):
    table = manifest(put(tmp_path, "a.png", "b.png", "c.png"), [("a.png", "mass"), ("b.png", "nodule"), ("c.png", odd)])
    with pytest.raises(UserError, match=f"line 4: .*{message}"):
        labels_of(table)
    assert odd in labels_of(table, allow="odd-labels")


def test_a_comma_may_be_part_of_a_class(tmp_path):
    rows = [("a.png", "carcinoma, ductal"), ("b.png", "carcinoma, lobular")]
    assert labels_of(manifest(put(tmp_path, "a.png", "b.png"), rows)) == [label for _, label in rows]


def test_rows_that_agree_count_once_and_others_are_refused(tmp_path):
    rows = [("a", 10, 1), ("a", 30, 1), ("b", "", 0)]
    put(tmp_path, "images/a.png", "images/b.png")
    assert labels_of(manifest(tmp_path, rows, ("image_id", "x", "Target"))) == ["0", "1"]
    with pytest.raises(UserError, match="already listed on line 2, with another label"):
        labels_of(manifest(tmp_path, [*rows, ("a", 50, 0)], ("image_id", "x", "Target")))


@pytest.mark.parametrize("written", ["/data/upload/3/a.png", r"D:\export\upload\3\a.png", "file:///srv/upload/3/a.png"])
def test_a_path_from_another_machine_is_found_by_its_end(tmp_path, written):
    put(tmp_path, "upload/3/a.png", "upload/4/a.png")
    (items,) = read_dataset(manifest(tmp_path, [(written, "x")]), Reading()).domains.values()
    assert [item.path for item in items] == [str(tmp_path / "upload/3/a.png")]


@pytest.fixture
def parquet(tmp_path):
    picture = (put(tmp_path, "a.png") / "a.png").read_bytes()
    columns = {"scan": [picture] * 72, "center": [n % 3 for n in ROWS], "dx": ILL, "mrn": PATIENT, "arm": [0, 1] * 36}
    pq.write_table(pa.table(columns), tmp_path / "train.parquet")
    return tmp_path / "train.parquet"


def test_parquet_has_its_columns_chosen_as_any_table(parquet):
    domains = read_dataset(parquet, Reading()).domains
    assert list(domains) == ["0", "1", "2"]
    assert {(item.group, item.label) for items in domains.values() for item in items} == {
        (str(patient), str(ill)) for patient, ill in zip(PATIENT, ILL, strict=True)
    }
    assert list(read_dataset(parquet, Reading(domain_column="arm")).domains) == ["0", "1"]


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("parquet", {"domain_column": "ward"}, "no column 'ward'"),
        ("parquet", {"group_by": "ward"}, "no column 'ward'"),
        ("parquet", {"layout": "class"}, "names levels of folders"),
        ("csv", {"layout": "class"}, "names levels of folders"),
        ("folders", {"label_column": "dx"}, "label-column=dx names a table's column"),
        ("folders", {"split_column": "set"}, "split-column=set names a table's column"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(parquet, tmp_path, form, settings, message):
    folders = tree(tmp_path / "folders", "{site}/{label}/{n}.png", count=1)
    data = {"parquet": parquet, "csv": manifest(tmp_path, [("a.png", "x")]), "folders": folders}[form]
    with pytest.raises(UserError, match=message):
        read_dataset(data, Reading(**settings))
