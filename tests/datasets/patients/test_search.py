"""Patients are found wherever they are written, and where they are not, every figure says so."""

import json
import shutil
import tarfile
from collections import defaultdict

import openpyxl
import pytest

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.datasets.reading.dataset import read_dataset
from tests.support.dicom_files import save_scan
from tests.support.helpers import configure, set_flags
from tests.support.inputs import CLASSES, cli, corpus, picture, put
from tests.support.sites import ONE_EACH

VIEWS = [(patient, view) for patient in range(6) for view in range(2)]
BY_PATIENT = [{f"{patient}{view}" for view in range(2)} for patient in range(6)]
RIDGE = {"backbone": "random-conv", "min-shard": 0, "scenario": "cross-silo"}


def filled(pattern, patient, view):
    """A file's name must end in the two digits that the tests know it by."""
    return pattern.format(label=CLASSES[patient % 2], p=patient, v=view, id=f"{patient}{view}")


def study(root, pattern="{label}/{id}.png"):
    return put(root, *(filled(pattern, *view) for view in VIEWS))


def table(file, header, row):
    file.parent.mkdir(exist_ok=True)
    file.write_text("\n".join([header, *(filled(row, *view) for view in VIEWS)]))
    return file


def scans(root, **tags):
    for patient, view in VIEWS:
        filled_tags = {tag: filled(value, patient, view) for tag, value in tags.items()}
        save_scan(root / filled("{label}/{id}.dcm", patient, view), picture((patient, view)), **filled_tags)
    return root


def groups_of(data, **settings):
    groups = defaultdict(set)
    for items in read_dataset(data, Reading(**settings)).domains.values():
        for item in (item for item in items if item.group):
            groups[item.group].add(item.path[-6:-4])
    return sorted(groups.values(), key=sorted)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("manifest.csv", "path,label,patient", "{label}/{id}.png,{label},P{p}"),
        ("metadata.tsv", "image_id\tMRN", "{id}\t44{p}"),
        ("notes/clinical.csv", "Patient No;Bild", "{p};../{label}/{id}.png"),
    ],
)
def test_a_table_that_lies_in_the_folder_gives_the_patients(tmp_path, name, header, row):
    table(study(tmp_path) / name, header, row)
    assert groups_of(tmp_path) == BY_PATIENT


def test_a_doubt_in_such_a_table_is_asked_about(tmp_path):
    table(study(tmp_path) / "list.csv", "file,patient,subject", "{id}.png,{p},{v}")
    with pytest.raises(UserError, match="patient or subject may be the group"):
        groups_of(tmp_path)
    assert groups_of(tmp_path, group_by="patient") == BY_PATIENT


def test_two_tables_that_disagree_are_refused(tmp_path):
    table(study(tmp_path) / "a.csv", "file,patient", "{id}.png,{p}")
    table(tmp_path / "b.csv", "file,patient", "{id}.png,x{p}")
    with pytest.raises(UserError, match=r"b\.csv puts .* already"):
        groups_of(tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b"\x81\x00\xff", b"file,patient,subject\nx.png,1,1\ny.png,1,2", b"a,b\n1,2,3"]
)
def test_a_table_about_something_else_is_passed_over(tmp_path, content):
    (study(tmp_path) / "other.csv").write_bytes(content)
    assert groups_of(tmp_path) == []


@pytest.mark.parametrize(
    "pattern",
    ["{label}/patient0000{p}/study1/{id}.png", "{label}/sub-0{p}_run-{id}.png", "{label}/Case {p}/{id}.png"],
)
def test_a_path_gives_the_patients(tmp_path, pattern):
    assert groups_of(study(tmp_path, pattern), layout="class") == BY_PATIENT


def test_folders_above_the_data_name_no_patient(tmp_path):
    assert groups_of(study(tmp_path / "case7", "{label}/patient{p}_{id}.png")) == BY_PATIENT
    assert groups_of(study(tmp_path / "case8")) == []


@pytest.mark.parametrize("pattern", ["x{p}/study1/{id}.png", "x{p}/study1/series/{id}.png", "view{v}/../x{p}/{id}.png"])
def test_folders_of_one_name_are_different_groups(tmp_path, pattern):
    manifest = table(study(tmp_path, pattern) / "list.csv", "path,label", pattern + ",{label}")
    assert groups_of(manifest, group_by="folder") == BY_PATIENT


def test_the_dicom_header_gives_the_patients_of_folders_and_of_a_manifest(tmp_path):
    assert groups_of(scans(tmp_path / "scans", PatientID="X{p}")) == BY_PATIENT
    assert groups_of(table(tmp_path / "list.csv", "path,label", "scans/{label}/{id}.dcm,{label}")) == BY_PATIENT


@pytest.mark.parametrize("tag", ["AccessionNumber", "accession_number", "(0008,0050)"])
def test_any_tag_can_be_named_where_an_export_has_blanked_the_patient(tmp_path, tag):
    scans(tmp_path, PatientID="Anonymous", AccessionNumber="A{p}")
    assert groups_of(tmp_path) == []
    assert groups_of(tmp_path, group_by=tag) == BY_PATIENT


def test_the_server_cannot_count_the_values_of_a_sites_tags(sites):
    with pytest.raises(UserError, match="Only the site may group by 'PatientBirthDate'"):
        sites(ONE_EACH).run("fedridge", RIDGE | {"group-by": "PatientBirthDate"})


@pytest.mark.parametrize("written", [("000{p}", "{p}"), ("{p}.0", "{p}"), ("P-00{p}", "p{p}")])
def test_an_id_that_is_written_in_two_ways_is_one_patient(tmp_path, written):
    rows = [filled(f"{{label}}/{{id}}.png,{{label}},{written[view]}", patient, view) for patient, view in VIEWS]
    (study(tmp_path) / "list.csv").write_text("\n".join(["path,label,patient", *rows]))
    assert groups_of(tmp_path / "list.csv") == BY_PATIENT


@pytest.mark.parametrize("second", [None, "=C2"], ids=["merged", "formula without a value"])
def test_cells_that_only_look_filled_stop_the_run_until_a_setting_decides(tmp_path, second):
    book = openpyxl.Workbook()
    book.active.append(["path", "label", "patient"])
    for patient, view in VIEWS:
        book.active.append([f"{patient}{view}", CLASSES[patient % 2], second if view else f"P{patient}"])
    book.save(study(tmp_path) / "list.xlsx")
    with pytest.raises(UserError, match="some images have a patient, but 6 have none"):
        corpus(tmp_path / "list.xlsx")
    assert corpus(tmp_path / "list.xlsx", allow="missing-groups").classes == CLASSES


def test_a_given_split_that_parts_a_patient_stops_the_run_until_a_setting_decides(tmp_path):
    put(tmp_path, *(filled(f"{('train', 'test')[v]}/{{label}}/patient{{p}}_{{id}}.png", p, v) for p, v in VIEWS))
    with pytest.raises(UserError, match="own split parts 6 groups, such as 'patient0'"):
        corpus(tmp_path)
    assert corpus(tmp_path, allow="parted-groups").classes == corpus(tmp_path, "fedavg", folds=2).classes == CLASSES


def by_image(finished):
    return finished.results["evaluation"].get("by_image", [])


def test_figures_are_by_image_until_the_user_says_that_each_image_is_a_patient(run, digits):
    unknown = run("fedridge", RIDGE)
    assert by_image(unknown) == ["plain", "slanted", "tinted"]
    assert by_image(run("fedridge", RIDGE | {"group-by": "none"})) == []
    assert "by image" in unknown.results["warnings"][0]
    assert "scores by image" in cli("report", unknown.folder, "--format", "markdown").stdout
    assert "by image" in cli("evaluate", unknown.folder, "--data", digits).stdout


def test_the_demo_knows_that_it_has_no_patients(run):
    assert by_image(run("fedridge", RIDGE | {"data": None, "domains": "plain"})) == []
    assert not configure(dataset="pacs", data="x").settings.join_copies


def test_each_real_site_says_for_itself_whether_its_patients_are_known(sites):
    federation = sites(ONE_EACH)
    federation.configs["slanted"]["group-by"] = "none"
    assert by_image(federation.run("fedridge", RIDGE)) == ["plain", "tinted"]


@pytest.mark.runs
def test_compare_draws_a_verdict_only_where_the_patients_are_known(own_digits, tmp_path):
    shutil.rmtree(own_digits / "slanted")
    for number, path in enumerate(sorted(own_digits.glob("tinted/*/*"))):
        path.rename(path.with_stem(f"patient{number // 2}_{number}"))
    settings = set_flags({"backbone-width": 4, "image-size": 16, "threads": 1})
    printed = cli("compare", "--data", own_digits, "--folds", 2, "--out", tmp_path / "out", *settings).stdout
    assert json.loads((tmp_path / "out/comparison.json").read_text())["by_image"] == ["plain"]
    assert "training alone at tinted." in printed
    assert "No verdict is drawn at plain." in printed


def test_the_ultrasound_folder_is_read_as_its_manifest(real_data, tmp_path):
    with tarfile.open(real_data / "breast-ultrasound.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "breast-ultrasound"
    as_folder, as_manifest = (read_dataset(data, Reading()).domains for data in (folder, folder / "manifest.csv"))
    assert as_folder == as_manifest
    assert all(item.group for items in as_folder.values() for item in items)
