"""Every dataset of the catalogue, from small fixtures in the forms in which it is published."""

import bz2
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from fedshift.common.config.catalogue import CATALOGUE
from fedshift.common.errors import UserError
from fedshift.datasets.catalogue.publishers import PUBLICATIONS
from fedshift.datasets.partition.simulated_data import SimulatedData
from fedshift.datasets.reading.dataset import list_domains
from tests.support.helpers import configure, short_run
from tests.support.published import parquet, png, shade

DOMAINNET = CATALOGUE["domainnet"].domains
DIGITS = np.arange(20) % 10


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def load(dataset, data, **settings):
    return SimulatedData(configure(dataset=dataset, data=str(data), image_size=8, **settings).settings).corpus


def assert_read(corpus, domains, classes, train, test):
    assert (corpus.order, corpus.classes) == (tuple(domains), tuple(classes))
    for domain in corpus.domains.values():
        assert ((~domain.test).sum(), domain.test.sum()) == (train, test)
        assert np.abs(domain.pixels.images[:, 4, 4, 0] - shade(domain.labels)).max() <= 1


def digit_images(side, channels):
    return np.broadcast_to(shade(DIGITS)[:, None, None, None], (20, side, side, channels)).astype(np.uint8)


def svhn_form(path):
    savemat(path, {"X": digit_images(32, 3).transpose(1, 2, 3, 0), "y": np.where(DIGITS, DIGITS, 10)[:, None]})


@pytest.mark.parametrize("copy", ["peng", "kd3a"])
def test_digit_five_mat_files(tmp_path, copy):
    (folder := tmp_path / "Digit-Five").mkdir()
    one_hot = {f"label_{split}": np.eye(10)[DIGITS] for split in ("train", "test")}
    savemat(folder / "mnist_data.mat", one_hot | dict.fromkeys(("train_32", "test_32"), digit_images(32, 1)[..., 0]))
    savemat(folder / "mnistm_with_label.mat", one_hot | dict.fromkeys(("train", "test"), digit_images(28, 3)))
    cell = np.empty((2, 2), object)
    for row in cell:
        row[0], row[1] = digit_images(28, 1).transpose(0, 3, 1, 2) / 255, DIGITS[:, None]
    savemat(folder / "usps_28x28.mat", {"dataset": cell})
    for split in ("train", "test"):
        svhn_form(folder / f"svhn_{split}_32x32.mat")
        if copy == "kd3a":
            svhn_form(folder / f"synth_{split}_32x32.mat")
    if copy == "peng":
        syn = {"data": digit_images(32, 3), "label": DIGITS[:, None]}
        savemat(folder / "syn_number.mat", {f"{s}_{key}": syn[key] for s in ("train", "test") for key in syn})
    archive = shutil.make_archive(tmp_path / "digits", "zip", tmp_path, "Digit-Five")
    assert_read(load("digits-five", archive), CATALOGUE["digits-five"].domains, "0123456789", 20, 20)
    assert load("digits-five", folder, order=2).order == ("svhn", "mnist", "syn", "usps", "mnist_m")


def test_digits_from_five_different_sources(tmp_path):
    for split, libsvm in (("train", "usps.bz2"), ("test", "usps.t.bz2")):
        parquet(tmp_path / f"mnist/mnist/{split}-00000-of-00001.parquet", {"image": DIGITS, "label": DIGITS}, {})
        svhn_form(tmp_path / f"{split}_32x32.mat")
        lines = [" ".join([str(d + 1), *(f"{i}:{shade(d) / 127.5 - 1}" for i in range(1, 257))]) for d in DIGITS]
        put(tmp_path / libsvm, bz2.compress("\n".join(lines).encode()))
        put(tmp_path / f"MNIST-M/mnist_m_{split}_labels.txt", "".join(f"{n}.png {d}\n" for n, d in enumerate(DIGITS)))
        for number, digit in enumerate(DIGITS.tolist()):
            put(tmp_path / f"MNIST-M/mnist_m_{split}/{number}.png", png(digit))
            put(tmp_path / f"SynthDigits/{split}_images/{number:06d}_{digit}.png", png(digit))
    assert_read(load("digits-five", tmp_path), CATALOGUE["digits-five"].domains, "0123456789", 20, 20)


def test_office_caltech10_with_its_other_spellings(tmp_path):
    for domain in ("amazon/images", "Caltech10", "webcam", "dslr"):
        for label, name in enumerate(("back_pack" if domain == "dslr" else "backpack", "bike")):
            put(tmp_path / "office_caltech_10" / domain / name / "frame_0001.jpg", png(label))
    assert_read(load("office-caltech10", tmp_path), CATALOGUE["office-caltech10"].domains, ["backpack", "bike"], 2, 0)


def test_pacs_folders_ignore_the_lists_whose_test_part_is_everything(tmp_path):
    for domain in CATALOGUE["pacs"].domains:
        for label, name in enumerate(("dog", "horse")):
            put(tmp_path / "pacs/images" / domain / name / "pic.jpg", png(label))
        for part in ("train", "crossval", "test"):
            put(tmp_path / f"pacs/splits/{domain}_{part}_kfold.txt", f"{domain}/dog/pic.jpg 1\n")
    assert_read(load("pacs", tmp_path), CATALOGUE["pacs"].domains, ["dog", "horse"], 2, 0)


def test_pacs_and_office_home_from_the_hub(tmp_path):
    for name, domains in (
        ("pacs", CATALOGUE["pacs"].domains),
        ("office-home", ("Art", "Clipart", "Product", "Real World")),
    ):
        columns = {"image": [1, 0] * 4, "label": [0, 1] * 4, "domain": np.repeat(domains, 2)}
        parquet(tmp_path / name / "data/train-00000-of-00001.parquet", columns, {"label": ["zebra", "../ant"]})
        assert_read(load(name, tmp_path / name), CATALOGUE[name].domains, ["../ant", "zebra"], 2, 0)


def test_office_home_as_its_publisher_packs_it(tmp_path):
    top = tmp_path / "files/OfficeHomeDataset_10072016"
    for domain in ("Art", "Clipart", "Product", "Real World"):
        put(top / f"{domain.replace(' ', '_')}.txt", f"./{domain.replace(' ', '_')}/Drill/00001.jpg 0\n")
        for label, name in enumerate(("Alarm_Clock", "Drill")):
            put(top / domain / name / "00001.jpg", png(label))
    put(top / "ImageInfo.csv", "name,url\n")
    archive = shutil.make_archive(tmp_path / "OfficeHome", "zip", tmp_path / "files")
    assert_read(load("office-home", archive), CATALOGUE["office-home"].domains, ["Alarm_Clock", "Drill"], 2, 0)


@pytest.mark.parametrize("form", ["zips", "folders", "parquet"])
def test_domainnet_and_its_48_classes(tmp_path, form):
    classes, data = ["bee", "train", "zebra"], tmp_path / "domainnet"
    for split, copies in (("train", 2), ("test", 1)):
        labels = [0, 1, 2] * copies
        if form == "parquet":
            columns = {"image": labels * 6, "label": labels * 6, "domain": np.repeat(range(6), len(labels))}
            parquet(data / f"data/{split}-00000-of-00001.parquet", columns, {"label": classes, "domain": DOMAINNET})
            continue
        for domain in DOMAINNET:
            paths = [f"{domain}/{classes[label]}/{split} {n}.jpg" for n, label in enumerate(labels)]
            lines = [f"{path} {label + 7}\n" for path, label in zip(paths, labels, strict=True)]
            put(data / ("txt" if form == "folders" else "") / f"{domain}_{split}.txt", "".join(lines))
            for path, label in zip(paths, labels, strict=True):
                put(data / path, png(label))
    for domain in DOMAINNET if form == "zips" else ():
        shutil.make_archive(data / domain, "zip", data, domain)
        shutil.rmtree(data / domain)
    assert_read(load("domainnet", data), DOMAINNET, classes, 6, 3)
    assert list(list_domains(data)) == list(DOMAINNET)
    subset = load("feddomainnet", data, order=2)
    assert len(subset.classes) == 48
    assert subset.order[0] == "infograph"
    assert [subset.classes[label] for label in subset.domains["real"].labels] == [
        "bee",
        "train",
        *["bee"] * 2,
        *["train"] * 2,
    ]


def test_a_list_must_not_leak_and_a_pickle_is_not_read(tmp_path):
    put(tmp_path / "a/real/dog/x.png", png(0))
    for split in ("train", "test"):
        put(tmp_path / f"a/real_{split}.txt", "real/dog/x.png 0\n")
    with pytest.raises(UserError, match="both training and testing"):
        list_domains(tmp_path / "a")
    put(tmp_path / "b/MNIST/test.pkl", b"")
    with pytest.raises(UserError, match="pickles"):
        list_domains(tmp_path / "b")
    put(tmp_path / "c/mnist_data.mat", b"not a matrix")
    with pytest.raises(UserError, match=r"Cannot read .*mnist_data\.mat"):
        list_domains(tmp_path / "c")


def summary(data, *wanted, **more):
    listed = list_domains(data, wanted, **more)
    return {
        name: [(item.label, item.test) for item in items if Path(item.path).exists()] for name, items in listed.items()
    }


@pytest.mark.parametrize("written", ["{}", "north/{}", "./data/North/{}"])
def test_lists_count_only_as_a_pair_for_a_domain_and_keep_its_class_names(tmp_path, written):
    for name in ("north/cat/1.png", "north/dog/2.png", "south/cat/1.png", "north/metadata.parquet"):
        put(tmp_path / name, png(0))
    plain = summary(tmp_path)
    for name in ("north_train", "all_train", "all_test", "splits_mini/north_train", "splits_mini/north_test"):
        put(tmp_path / f"{name}.txt", f"{written.format('cat/1.png')} 0\n")
    assert summary(tmp_path) == plain == {"north": [("cat", False), ("dog", False)], "south": [("cat", False)]}
    put(tmp_path / "north_test.txt", f"{written.format('dog/2.png')} 1\n")
    assert summary(tmp_path)["north"] == [("dog", True), ("cat", False)]
    assert summary(tmp_path, split_lists=False) == plain
    shutil.make_archive(tmp_path / "west", "zip", tmp_path / "south")
    assert list(summary(tmp_path)) == ["north", "south"]
    assert summary(tmp_path, "west") == {"west": [("cat", False)]}


def test_parquet_folders_name_the_domain_and_the_split_however_they_are_wrapped(tmp_path):
    for name in ("a/train/0000", "a/test/0000", "b/data/b_train", "b/data/b_test", "b/data/extra-0"):
        parquet(tmp_path / f"wrap/digits/{name}.parquet", {"image": [0], "label": [0]}, {})
    assert summary(tmp_path / "wrap/digits/b/data") == {"b": [("0", True), ("0", False)]}
    assert summary(tmp_path) == dict.fromkeys("ab", [("0", True), ("0", False)])  # noqa: RUF024


def test_every_entry_says_where_it_comes_from():
    assert PUBLICATIONS.keys() == CATALOGUE.keys() - {"demo", "folder"}
    assert all(sorted(entry.second_order) in ([], sorted(entry.domains)) for entry in CATALOGUE.values())


def test_real_samples(real_data, tmp_path):
    samples = real_data / "native-samples"
    shutil.copytree(samples / "mnist_m", tmp_path / "mnist_m")
    shutil.copy(samples / "usps-first50.h5", tmp_path / "usps.h5")
    corpus = load("digits-five", tmp_path, domains="mnist_m,usps")
    assert [(len(domain.labels), domain.test.sum()) for domain in corpus.domains.values()] == [(20, 10), (100, 50)]
    (Path(shutil.copytree(samples / "domainnet", tmp_path / "lists")) / "clipart").mkdir()
    put(tmp_path / "lists/real/dog/x.png", png(0))
    clipart = list_domains(tmp_path / "lists", ["clipart"])["clipart"]
    assert (len(clipart), sum(item.test for item in clipart), clipart[0].label) == (1000, 500, "aircraft_carrier")
    assert list(list_domains(samples / "mnist_m")) == ["mnist_m"]
    chosen = (samples / "domainnet/feddomainnet-48-classes.txt").read_text().split()
    assert list(configure(dataset="feddomainnet", data="/any").settings.classes) == sorted(chosen)


def test_three_real_digit_domains_train(real_data, tmp_path):
    settings = {
        "dataset": "digits-five",
        "data": str(real_data / "digits-five.tar.gz"),
        "domains": "mnist,mnist_m,usps",
    }
    results = short_run("finetune", settings | {"steps-per-epoch": 40, "batch-size": 32}, tmp_path / "run").results
    assert results["steps"][-1]["images"] == {"mnist": 1500, "mnist_m": 1500, "usps": 2007}
    assert results["last"] > 30
    listed = list_domains(real_data / "digits-five.tar.gz")
    assert {name: len(items) for name, items in listed.items()} == {"mnist": 7500, "mnist_m": 7500, "usps": 9298}
