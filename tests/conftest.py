"""What needs PyTorch is imported where it is used, since the process that only hands out the tests reads this too."""

import atexit
import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from fedshift.launch.environment import PRIVACY_SWITCHES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would scan all that the tests import, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton would otherwise report leaks.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test's fixtures put it in its tier. The long ones go first, so that the workers end together."""
    for item in items:
        if {"run", "sites"} & set(item.fixturenames):
            item.add_marker("runs")
        if "real_data" in item.fixturenames:
            item.add_marker("system")
    items.sort(key=lambda item: not item.get_closest_marker("system"))


@pytest.fixture(autouse=True)
def quick_tests_make_no_run(request, monkeypatch):
    if not any(map(request.node.get_closest_marker, ("runs", "system"))):
        monkeypatch.setattr(
            "fedshift.server_app.run._Run.complete",
            lambda run: pytest.fail("It makes a whole run, so mark it with `runs`."),
        )


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSHIFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        for name, value in PRIVACY_SWITCHES.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def digits(tmp_path_factory, private_environment):
    """Three of the demo's domains, with six images in each of four classes. Do not change it."""
    from fedshift.datasets.catalogue.demo import demo_folder
    from fedshift.datasets.folders.class_folders import image_files

    root = tmp_path_factory.mktemp("digits")
    for domain in ("plain", "slanted", "tinted"):
        for label in "0123":
            (root / domain / label).mkdir(parents=True)
            for path in image_files(demo_folder() / domain / label)[:6]:
                shutil.copy(path, root / domain / label)
    return root


@pytest.fixture
def own_digits(digits, tmp_path):
    return Path(shutil.copytree(digits, tmp_path / "digits"))


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("FEDSHIFT_TEST_DATA")):
        pytest.skip("FEDSHIFT_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """A four-block transformer in a local folder, in timm's layout, as settings."""
    import json

    import timm
    import torch
    from safetensors.torch import save_file

    folder, arguments = tmp_path_factory.mktemp("vit"), {"patch_size": 4, "embed_dim": 24, "depth": 4, "num_heads": 2}
    torch.manual_seed(0)
    save_file(
        timm.create_model("deit_small_patch16_224", img_size=16, **arguments).state_dict(), folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"architecture": "deit_small_patch16_224", "model_args": arguments}))
    return {"backbone": str(folder), "trainable-blocks": 2}


@pytest.fixture
def sites(digits, tmp_path):
    """From the domains of `digits` that each site holds to a federation."""
    from tests.support.sites import Sites

    return lambda holdings: Sites(digits, tmp_path / "sites", holdings)


@pytest.fixture
def run(digits, tmp_path):
    """Make a short inline run on `digits`, in a new folder unless `out` is given."""
    from tests.support.helpers import short_run

    def start(method="finetune", settings=None, *, out=None, **more):
        out = out or tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        return short_run(method, {"data": str(digits), **(settings or {})}, out, **more)

    return start
