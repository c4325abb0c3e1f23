"""Features are computed once for each image's content, and the cache keeps little else."""

import itertools
import shutil

import numpy as np
import pytest

from fedshift.client_app.loading import progress
from fedshift.client_app.loading.frozen_cache import FrozenCache
from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.errors import UserError
from fedshift.common.storage import cache
from fedshift.datasets.folders.class_folders import image_files
from tests.support.helpers import configure
from tests.support.inputs import put


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """The number of images in each batch that is stored."""
    monkeypatch.setenv("FEDSHIFT_CACHE", str(tmp_path / "cache"))
    batches, store = [], FrozenCache._store
    monkeypatch.setattr(FrozenCache, "_store", lambda self, new: batches.append(len(new)) or store(self, new))
    return batches


def site_of(data):
    return SimulatedRuntime(configure(method="fedridge", scenario="cross-silo", data=str(data), backbone_width=2))


def read_all(site):
    rows = {name: np.arange(len(domain.labels)) for name, domain in site.corpus.domains.items()}
    return list(site.images(rows, labelled=False).in_order(8))


def test_moved_images_and_an_added_one_compute_only_that(own_digits, computed, tmp_path, monkeypatch):
    read_all(site_of(own_digits))
    computed.clear()
    monkeypatch.setattr(cache, "_next_sweep", 0)
    read_all(site_of(put(shutil.move(own_digits, tmp_path / "moved"), "plain/0/new.png")))
    assert computed == [1]


def test_an_image_takes_a_few_kilobytes(own_digits, computed):
    read_all(site_of(own_digits))
    assert sum(entry.size() for entry in cache.entries()) < 72 * 10_000  # Its pixels would take 27,648 bytes.


def test_an_erased_image_loses_its_features(own_digits, computed, monkeypatch):
    site = site_of(own_digits)
    read_all(site)
    (features,) = cache.cache_root().glob(f"{cache.FEATURES}/*/{site.corpus.domains['plain'].pixels.digests[0]:016x}")
    image_files(own_digits / "plain")[0].unlink()
    monkeypatch.setattr(cache, "_next_sweep", 0)
    read_all(site_of(own_digits))
    assert not features.exists()


def test_an_image_that_changes_before_its_features_are_made_stops_the_run(own_digits, computed):
    site = site_of(own_digits)
    first, second, *_ = image_files(own_digits / "plain")
    shutil.copy(second, first)
    with pytest.raises(UserError, match="has changed or gone"):
        read_all(site)


def test_progress_counts_images_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress.time, "monotonic", itertools.count(0, 20).__next__)
    shown = progress.FeatureProgress("north", lambda: 1000)
    shown.computing(100)
    shown.computing(100)
    assert capsys.readouterr().err == "north: features of 100 of 1,000 images, 0:03:00 left\n"
