"""Manifests as people type them."""

import csv
import io

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedshift.common.errors import UserError
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.tables.table_files import read_table
from tests.support.inputs import CLASSES, SITES, cli, corpus, tree

CELLS = [(site, kind, n) for site in SITES for kind in range(2) for n in range(6)]
UNICODE = ("utf-8", "utf-8-sig", "utf-16")
RARE_WORD = "啡巴馆盗啡巴"  # Its bytes look more like text in Windows-1252.


@pytest.fixture
def folder(tmp_path):
    return tree(tmp_path, "images/{site}{kind}{n}.png")


def write(folder, header="path,label,domain", row="images/{id}.png,{label},{site}", labels=None, encoding="utf-8"):
    labels = labels or (lambda site, kind, n: CLASSES[kind])
    rows = [row.format(id=f"{site}{kind}{n}", label=labels(site, kind, n), site=site, n=n) for site, kind, n in CELLS]
    (folder / "list.csv").write_text("\n".join([header, *rows]), encoding=encoding)
    return folder / "list.csv"


@pytest.mark.parametrize(
    ("header", "row", "settings"),
    [
        ("image,diagnosis,site", "images/{id}.png,{label},{site}", {}),
        ("ID,File Name,Class,Hospital", "{n},images/{id}.png,{label},{site}", {}),
        ("path,label,domain,site,class,set", "images/{id}.png,{label},{site},left,x,B", {}),
        (
            "bild,befund,ort",
            "images/{id}.png,{label},{site}",
            {"path-column": "bild", "label-column": "Befund", "domain-column": "ort"},
        ),
        ("path,label,domain", "images/{id},{label},{site}", {}),
        ("path,label,domain", "images/{id}.PNG,{label},{site}", {}),
        ("image_id,dx,centre", "{id},{label},{site}", {}),
    ],
)
def test_other_columns_and_ids_give_the_clean_result(folder, header, row, settings):
    clean = corpus(write(folder))
    typed = corpus(write(folder, header, row), **settings)
    assert (typed.fingerprint(), typed.order) == (clean.fingerprint(), SITES)


@pytest.mark.parametrize(
    ("labels", "classes", "noted"),
    [
        (lambda site, kind, n: kind if site == "north" else float(kind), ("0", "1"), True),
        (lambda site, kind, n: CLASSES[kind].title() if n < 2 else CLASSES[kind], CLASSES, True),
        (
            lambda site, kind, n: ("no finding", "mass")[kind].replace(" ", "_" if n else " "),
            ("mass", "no_finding"),
            True,
        ),
        (lambda site, kind, n: float(kind), ("0.0", "1.0"), False),
        (lambda site, kind, n: "aA"[kind], ("A", "a"), False),
        (lambda site, kind, n: ("1.1", "1.10")[kind], ("1.1", "1.10"), False),
    ],
)
def test_spellings_of_one_label_are_one_class_with_a_note(folder, labels, classes, noted):
    loaded = corpus(write(folder, labels=labels))
    assert loaded.classes == classes
    assert any("is read as" in note for note in loaded.notes) == noted


@pytest.mark.parametrize(("encoding", "classes"), [("cp1251", ("норма", "опухоль")), ("shift_jis", ("悪性", "良性"))])
def test_text_that_is_not_unicode_is_announced_and_a_setting_names_it(folder, encoding, classes):
    manifest = write(folder, labels=lambda site, kind, n: classes[kind], encoding=encoding)
    printed = cli("data", "check", manifest).output
    assert "Windows-1252" in printed
    assert "--set encoding=" in printed
    loaded = corpus(manifest, encoding=encoding)
    assert loaded.classes == classes
    assert not loaded.notes


@given(
    st.text(st.characters(categories=["L", "S"], min_codepoint=0xA1), min_size=1, max_size=8), st.sampled_from(UNICODE)
)
@example(RARE_WORD, "utf-8")
def test_unicode_is_read_as_written_however_odd_it_looks(tmp_path_factory, label, encoding):
    manifest = tmp_path_factory.mktemp("odd") / "list.csv"
    manifest.write_text("path,label\n" + f"a.png,{label}\n" * 12, encoding=encoding)
    file_index = FileIndex()
    assert set(read_table(file_index, manifest, ("path", "label")).columns[1].values) == {label}
    assert not file_index.notes


def test_valid_unicode_is_taken_however_odd_it_looks_unless_an_encoding_is_named(folder):
    manifest = write(folder, labels=lambda site, kind, n: (RARE_WORD, "other")[kind])
    assert RARE_WORD in corpus(manifest).classes
    assert RARE_WORD.encode().decode("cp1252") in corpus(manifest, encoding="cp1252").classes


def test_the_first_sheet_of_a_workbook_is_read(folder):
    book = openpyxl.Workbook()
    for row in [["Our study"], [], ["Image", "Label", "Site"], *([f"{s}{k}{n}", k, s] for s, k, n in CELLS)]:
        book.active.append(row)
    book.create_sheet("notes").append(["path", "label"])
    book.save(folder / "list.xlsx")
    assert corpus(folder / "list.xlsx").fingerprint() == corpus(write(folder, labels=lambda s, k, n: k)).fingerprint()
    (folder / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(UserError, match=r"Save it as \.xlsx"):
        corpus(folder / "old.xls")


def test_splits_under_usual_names_and_no_domain_column(folder):
    manifest = write(folder, "file,label,subset", "images/{id}.png,{label},{n}")
    words = dict(zip("012345", ["Training", "train", "", "val", "Validation", "TEST"], strict=True))
    header, *rows = manifest.read_text().splitlines()
    manifest.write_text("\n".join([header, *(row[:-1] + words[row[-1]] for row in rows)]))
    (domain,) = corpus(manifest, allow="missing-splits").domains.values()
    assert (domain.train.sum(), domain.validation.sum(), domain.test.sum()) == (12, 8, 4)


@pytest.mark.parametrize(
    ("header", "row", "settings", "message"),
    [
        ("path,befund,domain", "images/{id}.png,{label},{site}", {}, "column 'label'.*befund.*label-column=NAME"),
        ("path,class,dx", "images/{id}.png,{label},{site}", {}, "class or dx may be the label"),
        ("path,label,ort", "images/{id}.png,{label},{site}", {"domain-column": "place"}, "no column 'place'"),
        ("path,label,domain", "gone/{id}.png,{label},{site}", {}, r"(?s)24 images cannot be read.*and 14 more"),
    ],
)
def test_what_cannot_be_told_is_named(folder, header, row, settings, message):
    with pytest.raises(UserError, match=message):
        corpus(write(folder, header, row), **settings)


def test_an_id_that_fits_two_files_is_refused_and_unlisted_images_are_counted(folder):
    (folder / "images/north00.jpg").write_bytes((folder / "images/north00.png").read_bytes())
    with pytest.raises(UserError, match="line 2: images/north00 may be any of"):
        corpus(write(folder, row="images/{id},{label},{site}"))
    passed_over = corpus(write(folder), domains="north").account.passed_over
    assert "no list names: 1," in passed_over
    assert "domains that were not chosen: 12," in passed_over


def test_predict_takes_a_manifest_and_keeps_its_order(folder, run):
    finished = run(settings={"data": str(write(folder))})
    (folder / "new.csv").write_text("image_id\nsouth15\nnorth00\n")
    assert cli("predict", finished.folder, folder / "new.csv", "--csv", folder / "out.csv").exit_code == 0
    rows = list(csv.DictReader(io.StringIO((folder / "out.csv").read_text())))
    assert [row["path"] for row in rows] == [str(folder / "images/south15.png"), str(folder / "images/north00.png")]
