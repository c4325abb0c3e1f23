"""Images as people keep them: odd files, odd folders, manifests, and `fedshift data check`."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.errors import UserError
from fedshift.common.names import agree
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.images.decode import decode, decode_each
from fedshift.datasets.reading.dataset import list_domains
from tests.support.helpers import fedshift
from tests.support.inputs import corpus

GREY = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
GREY[0] = [0, 255] * 4  # so that a stretch leaves it as it is


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.PNG", "L", {}),
        ("a.png", "P", {}),
        ("a.png", "LA", {}),
        ("a.png", "I;16", {}),
        ("a.pgm", "I;16", {}),
        ("a.TIF", "I;16", {}),
        ("a.tiff", "CMYK", {"compression": "tiff_lzw"}),
        ("a.bmp", "RGB", {}),
        ("a.webp", "RGBA", {"lossless": True}),
    ],
)
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, name, mode, options):
    image = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GREY).convert(mode)
    image.save(tmp_path / name, **options)
    assert (decode(*image_files(tmp_path), 8) == GREY[..., None]).all()


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert np.abs(decode(tmp_path / "a.jpg", 8) - np.array([200, 30, 90])).max() <= 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_images_and_archives_are_refused_from_their_headers(tmp_path):
    for side in (10_001, 50_000):
        (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
        assert "size limit of 100,000,000 pixels" in next(decode_each([tmp_path / "huge.pgm"], 8))
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as zipped:
        zipped.writestr("a/b/c.png", "x")
        zipped.filelist[0].file_size = 2**31
    member = tarfile.TarInfo("a/b/c.png")
    member.size = 2**31
    (tmp_path / "bomb.tar").write_bytes(member.tobuf() + bytes(1024))
    for name in ("bomb.zip", "bomb.tar"):
        with pytest.raises(UserError, match=r"size limit of 1\.0 GiB"):
            list_domains(tmp_path / name)


def test_a_link_in_an_archive_cannot_reach_outside(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        link = tarfile.TarInfo("a/b/c.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "a.tar")
        tar.addfile(link)
    with pytest.raises(UserError, match="nor a link to one in it"):
        list_domains(tmp_path / "a.tar")


def test_links_litter_any_script_and_spellings_change_nothing(own_digits, tmp_path):
    for domain in own_digits.iterdir():
        (domain / "3").rename(domain / "é 三")
    clean = corpus(own_digits).fingerprint()
    (own_digits / "slanted" / "é 三").rename(own_digits / "slanted" / unicodedata.normalize("NFD", "É_三"))
    (own_digits / "plain").rename(tmp_path / "elsewhere")
    (own_digits / "plain").symlink_to(tmp_path / "elsewhere")
    (own_digits / "tinted" / "0" / "loop").symlink_to(own_digits / "tinted" / "0")
    for litter in ("$RECYCLE.BIN/a/x.png", "tinted/@eaDir/x.png", "tinted/desktop.ini", "README.txt"):
        (own_digits / litter).parent.mkdir(parents=True, exist_ok=True)
        (own_digits / litter).touch()
    before = {path: path.stat().st_mtime_ns for path in own_digits.rglob("*")}
    messy = corpus(own_digits)
    assert messy.fingerprint() == clean
    assert "is read as 'é 三'" in messy.notes[0]
    assert before == {path: path.stat().st_mtime_ns for path in own_digits.rglob("*")}  # Read-only data would do.


def test_names_that_may_differ_in_meaning_are_kept_apart():
    held = {"x": {"a", "A", "HER2-", "1-2", "mug"}, "y": {"a", "HER2", "12", "mugs"}}
    agreement = agree(held)
    assert set(agreement.classes) == held["x"] | held["y"]
    assert agree({"x": {"cat", "dog"}, "t": {"Cat"}, "u": {"Dog"}}, "t", ("dog", "cat")).spellings["Cat"] == "cat"


def test_unreadable_images_are_skipped_only_on_request(own_digits, digits):
    (own_digits / "plain" / "0" / "empty.png").touch()
    (own_digits / "tinted" / "1" / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(UserError, match=r"(?s)empty\.png.*gone\.png: No such file.*skip-unreadable=true"):
        corpus(own_digits)
    skipping = corpus(own_digits, **{"skip-unreadable": True})
    assert skipping.fingerprint() == corpus(digits).fingerprint()
    assert "gone.png" in skipping.notes[0]


def test_the_cache_notices_an_edit_that_keeps_size_and_date(tmp_path, own_digits):
    Image.new("L", (4, 4), 0).save(path := own_digits / "plain" / "0" / "0.bmp")
    status, before = path.stat(), corpus(own_digits).fingerprint()
    Image.new("L", (4, 4), 9).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert corpus(own_digits).fingerprint() != before


def test_the_cache_survives_a_kill_and_two_readers(own_digits, digits):
    script = (
        "import os, sys\nfrom fedshift.datasets.images import pixel_cache as cache\n"
        "from fedshift.datasets.folders import class_folders as folders\n"
        "if sys.argv[2] == 'die': cache.np.save = lambda *_: os.kill(os.getpid(), 9)\n"
        "print(cache.cached_pixels(list(map(str, folders.image_files(sys.argv[1]))), 8)[0].fingerprint)"
    )

    def start(data, fate="live"):
        return subprocess.Popen([sys.executable, "-c", script, data, fate], stdout=subprocess.PIPE)

    assert start(own_digits, "die").communicate()[0] == b""
    printed = [process.communicate()[0] for process in [start(own_digits), start(own_digits), start(digits)]]
    assert len(set(printed)) == 1
    assert len(printed[0]) > 32


def rows_of(root):
    return [(str(path.relative_to(root)), path.parts[-2], path.parts[-3]) for path in image_files(root)]


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("path,label,domain\n", "{0},{1},{2}\n", "utf-8"),
        ("sep=;\r\nÜbersicht\r\n\r\nDomain; Path ;LABEL;note\r\n", '{2};"{0}"; {1} ;"a;b"\r\n;;;\r\n', "cp1252"),
        ("path\tlabel\tdomain\tsplit\r", "{0}\t{1}\t{2}\tTrain\r", "utf-16"),
        ("path,label,domain,split\n", ".\\{0},{1},{2}\n", "utf-8-sig"),
    ],
)
def test_a_manifest_reads_like_the_folders(own_digits, header, row, encoding):
    text = header + "".join(row.format(*fields) for fields in rows_of(own_digits)[::-1])
    (own_digits / "list.csv").write_bytes(text.encode(encoding))
    assert corpus(own_digits / "list.csv").fingerprint() == corpus(own_digits).fingerprint()


def test_a_manifests_accents_are_composed(tmp_path):
    """Otherwise they would sort elsewhere, and change the order of labels and domains."""
    (tmp_path / "list.csv").write_text("path,label,domain\na.png,e\u0301t,o\u0308st\n", encoding="utf-8")
    assert {name: items[0].label for name, items in list_domains(tmp_path / "list.csv").items()} == {"öst": "ét"}


def test_a_manifest_gives_splits_and_an_unlabelled_folder(own_digits, run):
    rows = [row for row in rows_of(own_digits) if row[2] != "tinted"]
    lines = [",".join([*row, "train" if number % 6 else "test"]) for number, row in enumerate(rows)]
    (own_digits / "list.csv").write_text("\n".join(["path,label,domain,split", *lines, "tinted,,tinted,"]))
    loaded = corpus(own_digits / "list.csv", "pl")
    assert [int(domain.test.sum()) for domain in loaded.domains.values()] == [4, 4, 0]
    assert loaded.domains["tinted"].labels.tolist() == [-1] * 24
    assert run("pl", {"data": str(own_digits / "list.csv")}).results["target_accuracy"] is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat,x", "needs a header row"),
        ("path,label,domain\n", "lists no images"),
        ("path,label,domain,label\n", "two columns named 'label'"),
        ("path,label,domain\na.png,cat,\n", "line 2: the domain is empty"),
        ("path,label,domain\na.png,cat\0,x\n", "line 2: the label .* holds a control character"),
        ("path,label,domain\na,b.png,cat,x\n", "line 2 has more fields"),
        ("path,label,domain,split\na.png,cat,x,fold1\n", "line 2: the split is 'fold1'"),
        ("path,label,domain\na.png,cat,x\n./a.png,dog,x\n", "line 3: ./a.png is already listed on line 2"),
        ("path,label,domain\na.png,cat,x\nb.png,,x\n", r"no label in the manifest, such as .*b\.png"),
        ("path,label,domain\na.png,cat,x\nb.png,dog,x\n", r"a\.png: No such file"),
    ],
)
def test_a_bad_manifest_is_explained(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        corpus(tmp_path / "list.csv")


@pytest.mark.runs
def test_an_ascii_terminal_gets_escaped_names(digits, tmp_path):
    rows = f"{digits}/plain/0,café,a\n{digits}/plain/1,tea,a\n"
    (tmp_path / "m.csv").write_text(f"path,label,domain\n{rows}", encoding="utf-8")
    done = fedshift("data", "check", tmp_path / "m.csv", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert r"caf\xe9" in done.stdout


def test_data_check_finds_each_kind_of_fault(own_digits, digits, tmp_path):
    assert "No problems found" in CliRunner().invoke(app, ["data", "check", str(digits)]).output
    shutil.rmtree(own_digits / "slanted" / "2")
    (own_digits / "plain").rename(tmp_path / "train")
    (test := own_digits / "plain" / "test" / "0").mkdir(parents=True)
    (tmp_path / "train").rename(own_digits / "plain" / "train")
    Image.open(original := image_files(own_digits / "plain")[0]).save(test / "[red]copy.bmp")
    (own_digits / "tinted" / "1" / "bad.png").touch()
    (own_digits / "tinted" / "1" / "scan.heic").touch()

    done = CliRunner().invoke(app, ["data", "check", str(own_digits), "--json"])
    report = json.loads(done.stdout)
    assert done.exit_code == 2
    assert report["domains"]["plain"]["classes"] == {"0": 7, "1": 6, "2": 6, "3": 6}
    assert [domain["missing_classes"] for domain in report["domains"].values()] == [[], ["2"], []]
    assert [file["path"] for file in report["unreadable"]] == [str(own_digits / "tinted/1/bad.png")]
    assert report["passed_over"] == [str(own_digits / "tinted/1/scan.heic")]
    (group,) = report["duplicates"]
    assert group["paths"] == [str(test / "[red]copy.bmp"), str(original)]
    assert (group["across_splits"], group["across_domains"], group["across_classes"]) == (True, False, False)

    shown = CliRunner().invoke(app, ["data", "check", str(own_digits), "--contact-sheet", str(tmp_path / "sheet.png")])
    assert "[red]copy.bmp" in shown.output
    assert "slanted: 2" in shown.output
    assert Image.open(tmp_path / "sheet.png").height > 4 * 64
