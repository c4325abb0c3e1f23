import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from fedshift.common.errors import UserError
from fedshift.common.training.pixels import random_crop
from fedshift.datasets.catalogue.demo import demo_folder
from fedshift.datasets.folders.class_folders import image_files
from fedshift.datasets.images import pixel_cache
from fedshift.datasets.images.decode import decode
from fedshift.datasets.reading.dataset import list_domains
from tests.support.helpers import configure
from tests.support.inputs import corpus


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_with_a_top_folder_and_litter_reads_like_the_folder(own_digits, digits, tmp_path, kind):
    for litter in ("plain/0/._x.png", "plain/.ipynb_checkpoints/x.png", "__MACOSX/plain/x.png", "plain/0/Thumbs.db"):
        (own_digits / litter).parent.mkdir(parents=True, exist_ok=True)
        (own_digits / litter).write_text("litter")
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "digits")
    assert corpus(archive).fingerprint() == corpus(digits).fingerprint()


@pytest.mark.parametrize("layout", ["{domain}/{split}/{label}", "{split}/{domain}/{label}"])
def test_train_and_test_folders_are_kept(digits, tmp_path, layout):
    for number, path in enumerate(image_files(digits)):
        split = "test" if number % 6 == 0 else "train"
        folder = tmp_path / layout.format(domain=path.parts[-3], label=path.parts[-2], split=split)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    loaded = corpus(tmp_path)
    assert loaded.classes == ("0", "1", "2", "3")
    assert {name: int(domain.test.sum()) for name, domain in loaded.domains.items()} == dict.fromkeys(
        ("plain", "slanted", "tinted"), 4
    )


def test_a_class_named_train_is_a_class(own_digits):
    for domain in own_digits.iterdir():
        (domain / "0").rename(domain / "train")
    assert corpus(own_digits).classes == ("1", "2", "3", "train")


def test_a_class_has_one_id_where_a_domain_lacks_others(own_digits):
    shutil.rmtree(own_digits / "slanted" / "0")
    shutil.rmtree(own_digits / "plain" / "2")
    loaded = corpus(own_digits)
    assert set(loaded.domains["slanted"].labels) == {1, 2, 3}
    assert set(loaded.domains["plain"].labels) == {0, 1, 3}


def test_all_unreadable_images_are_named_before_training(own_digits, run, tmp_path):
    (own_digits / "plain" / "0" / "empty.png").touch()
    (own_digits / "tinted" / "1" / "cut.png").write_bytes(image_files(own_digits / "tinted")[0].read_bytes()[:90])
    with pytest.raises(UserError, match=r"(?s)empty\.png.*cut\.png"):
        run(settings={"data": str(own_digits)}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_layouts_are_explained(own_digits):
    with pytest.raises(UserError, match="Did you mean 'plain'"):
        corpus(own_digits, domains="plane")
    with pytest.raises(UserError, match="Did you mean 'tinted'"):
        corpus(own_digits, "fdac", target="tint")
    with pytest.raises(UserError, match="not in class folders"):
        corpus(own_digits / "plain/0")
    (own_digits / "tinted" / "3").rename(own_digits / "tinted" / "three")
    with pytest.raises(UserError, match="'three' that no source has"):
        corpus(own_digits, "fdac")
    shutil.copy(image_files(own_digits)[0], own_digits / "plain" / "loose.png")
    with pytest.raises(UserError, match=r"loose\.png lies beside class folders"):
        corpus(own_digits)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as zipped:
        zipped.writestr("../escaped.png", "x")
    with tarfile.open(tmp_path / "bad.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo(str(tmp_path / "escaped.png")), io.BytesIO())
    for name in ("bad.zip", "bad.tar"):
        with pytest.raises(UserError, match="outside its folder"):
            list_domains(tmp_path / name)
    assert not (tmp_path / "escaped.png").exists()


def test_images_are_decoded_once_and_again_when_they_change(own_digits, monkeypatch):
    before = corpus(own_digits).fingerprint()
    with monkeypatch.context() as patch:
        patch.setattr(pixel_cache, "decode_each", None)
        assert corpus(own_digits).fingerprint() == before
    Image.new("RGB", (9, 9), "red").save(image_files(own_digits)[0])
    assert corpus(own_digits).domains["plain"].pixels.images[0, 0, 0].tolist() == [255, 0, 0]


def test_deep_transparent_and_rotated_images(tmp_path):
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert (decode(tmp_path / "deep.png", 4) == 100).all()
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (decode(tmp_path / "clear.png", 4) == 255).all()
    pixels, exif = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8), Image.Exif()
    exif[274] = 3
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    assert (decode(tmp_path / "turned.png", 4) == pixels[::-1, ::-1]).all()


def test_random_crops_are_windows_of_their_own_image():
    pixels = torch.randint(256, (64, 10, 10, 3), dtype=torch.uint8)
    found = set()
    for image, crop in zip(pixels, random_crop(pixels, 8, flip=True), strict=True):
        windows = {
            (r, c, f): image[r : r + 8, c : c + 8].flip([1] * f) for r in range(3) for c in range(3) for f in (0, 1)
        }
        (place,) = [key for key, window in windows.items() if torch.equal(window, crop)]
        found.add(place)
    assert len(found) > 12


def test_demo_domains_share_no_digit():
    names = [path.name for path in image_files(demo_folder())]
    assert len(names) == len(set(names)) == 1797


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("office-caltech10", {"amazon": 958, "caltech": 1123, "webcam": 295, "dslr": 157}),
        ("pacs", {"photo": 1670, "cartoon": 2344, "sketch": 3929, "art_painting": 2048}),
    ],
)
def test_real_archives_have_the_papers_counts_and_order(real_data, name, counts):
    archive = real_data / f"{name}.tar.gz"
    listed = list_domains(archive, configure(dataset=name, data=str(archive)).settings.domains)
    assert [(domain, len(items)) for domain, items in listed.items()] == list(counts.items())
