"""Reading the digit datasets as they are published: Digit-Five's .mat files, and USPS as HDF5 or LIBSVM text."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from fedshift.datasets.reading.containers import Record, extract, extracted_images, from_extra
from fedshift.datasets.reading.file_index import FileIndex, Unpacking
from fedshift.datasets.reading.items import Item, Listing, in_folder_order

# Where a domain comes in several forms, the first one that is present counts.
_FORMS = [
    ("mnist", ["mnist_data.mat"]),
    ("mnist_m", ["mnistm_with_label.mat"]),
    ("usps", ["usps_28x28.mat"]),
    ("usps", ["usps.h5"]),
    ("usps", ["usps.bz2", "usps.t.bz2"]),
    ("svhn", ["svhn_train_32x32.mat", "svhn_test_32x32.mat"]),
    ("svhn", ["train_32x32.mat", "test_32x32.mat"]),
    ("syn", ["syn_number.mat"]),
    ("syn", ["synth_train_32x32.mat", "synth_test_32x32.mat"]),
]
_DOMAINS = {name: domain for domain, names in _FORMS for name in names}
_MAT_KEYS = {
    "mnist_data.mat": ("{}_32", "label_{}"),
    "mnistm_with_label.mat": ("{}", "label_{}"),
    "syn_number.mat": ("{}_data", "{}_label"),
}


def list_digit_files(file_index: FileIndex, files: list[Path]) -> Listing:
    by_name = {file.name.lower(): file for file in files}
    listing = Listing()
    for domain, names in _FORMS:
        if names[0] in by_name:
            listing.setdefault(
                domain, partial(_read, file_index, domain, [by_name[name] for name in names if name in by_name])
            )
    return listing


def extract_digit_files(files: list[Path]) -> Path:
    return extract(files, _records)


def _read(file_index: FileIndex, domain: str, files: list[Path]) -> list[Item]:
    images = extracted_images(file_index, extract_digit_files(files), Unpacking("digits", files))
    return in_folder_order([item for name, item in images if name == domain])


def _records(file: Path) -> Iterator[Record]:
    domain = _DOMAINS[file.name.lower()]
    for images, labels, test in _arrays(file):
        scale = 255 if images.dtype.kind == "f" and images.max() <= 1 else 1
        digits = labels.argmax(1) if labels.shape[1:] == (10,) else labels.ravel().astype(int) % 10  # 10 stands for 0.
        for image, digit in zip(images, digits, strict=True):
            pixels = np.squeeze(image * scale).round().clip(0, 255).astype(np.uint8)
            content = io.BytesIO()
            Image.fromarray(pixels).save(content, "BMP")
            yield Record(content.getvalue(), domain, str(digit), "test" if test else "train")


def _arrays(file: Path) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Images with the sample axis first, their labels, and whether they are for testing."""
    name = file.name.lower()
    if name.endswith(".h5"):
        with from_extra("h5py", file).File(file) as groups:
            for split in ("train", "test"):
                yield groups[split]["data"][:].reshape(-1, 16, 16), groups[split]["target"][:], split == "test"
    elif name.endswith(".bz2"):
        from sklearn.datasets import load_svmlight_file

        values, labels = load_svmlight_file(str(file), n_features=256, zero_based=False)
        yield (values.toarray().reshape(-1, 16, 16) + 1) / 2, labels - 1, ".t." in name
    else:
        from scipy.io import loadmat

        arrays = loadmat(file)
        if name in _MAT_KEYS:
            for split in ("train", "test"):
                images, labels = (arrays[key.format(split)] for key in _MAT_KEYS[name])
                yield images.reshape(-1, 32, 32) if name == "mnist_data.mat" else images, labels, split == "test"
        elif name == "usps_28x28.mat":
            for (images, labels), test in zip(arrays["dataset"], (False, True), strict=True):
                yield images, labels, test
        else:
            yield np.moveaxis(arrays["X"], 3, 0), arrays["y"], "test" in name
