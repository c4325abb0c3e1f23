"""What a user's own images get when no setting says otherwise."""

import pytest
from PIL import Image

from fedshift.common.config.request import Request
from fedshift.common.config.resolve import resolve
from fedshift.common.errors import UserError
from fedshift.common.models.pretrained import locate
from fedshift.datasets.partition.tiny_images import are_tiny
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.reporting.observer import Silent
from fedshift.server_app.run import ask_if_tiny
from fedshift.strategies import find_method
from tests.support.helpers import configure
from tests.support.sites import ONE_EACH

DINO = "facebook/dinov2-small"


@pytest.mark.parametrize("dataset", ["folder", "ham10000", "fed-isic2019", "breast-ultrasound"])
@pytest.mark.parametrize("method", ["fedridge", "fedavg", "reffil"])
def test_own_images_get_the_best_recipe(method, dataset):
    settings = configure(method=method, dataset=dataset, data="/images", scenario="cross-silo").settings
    found = settings.backbone, settings.readout, settings.image_size, settings.fit, settings.class_weight
    assert (*found, settings.site_heads) == (DINO, "mixed", 224, "pad", "balanced", True)


@pytest.mark.parametrize("chosen", [{"dataset": "pacs"}, {"preset": "paper"}])
def test_a_papers_protocol_stays(chosen):
    settings = configure(method="fedavg", data="/images", **chosen).settings
    found = settings.backbone, settings.fit, settings.class_weight, settings.site_heads
    assert found == ("resnet10", "stretch", "none", False)


@pytest.mark.parametrize("chosen", [{"backbone-width": 8}, {"mirror": False}, {"image-size": 28}, {"image-size": 96}])
def test_a_setting_of_the_random_network_keeps_that_network(chosen):
    assert configure(method="fedridge", data="/images", **chosen).settings.backbone == "random-conv"


@pytest.mark.parametrize("chosen", [{"epsilon": 1}, {"backbone": "resnet50"}])
def test_the_mixed_readout_gives_way(chosen):
    assert configure(method="fedridge", data="/images", **chosen).settings.readout == "last"


def test_site_heads_give_way_to_a_threshold():
    assert not configure(method="fedavg", data="/images", sensitivity=0.9).settings.site_heads


@pytest.mark.parametrize(("side", "backbone"), [(64, "random-conv"), (65, DINO)])
def test_only_tiny_images_do_without_a_download(own_digits, side, backbone):
    for path in own_digits.glob("tinted/*/*"):
        Image.open(path).resize((side, 20)).save(path)
    request = Request([{"method": "fedridge", "data": str(own_digits)}])
    assert resolve(request, find_method, are_tiny).settings.backbone == backbone


@pytest.mark.parametrize("side", [64, 65])
def test_a_server_asks_its_clients_whether_their_images_are_tiny(sites, side):
    federation = sites(ONE_EACH)
    for path in federation.data["tinted"].rglob("*.png"):
        Image.open(path).resize((side, 20)).save(path)
    real = InlineGrid(dict(enumerate(federation.configs.values(), 2)))
    deployed = configure(engine="deployment", sites=list(ONE_EACH), backbone="resnet10")
    simulated = configure(data=str(federation.data["tinted"]))
    assert ask_if_tiny(real, Silent(), deployed) == ask_if_tiny(InlineGrid(), Silent(), simulated) == (side == 64)


def test_a_failed_download_names_the_choices(monkeypatch):
    def offline(*arguments):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", offline)
    with pytest.raises(UserError, match=r"(?s)no network.*backbone=FOLDER.*backbone=random-conv"):
        locate(DINO)
