"""The mixed readout, against the same features worked out with timm's own network."""

import pytest
import timm
import torch
from torch.nn import functional as F

from fedshift.common.errors import UserError
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.training.pixels import normalise
from tests.support.helpers import configure

MIXED = {"readout": "mixed", "trainable-blocks": 0, "image-size": 32}


@pytest.fixture
def backbone(tiny_vit):
    return configure(method="fedavg", **tiny_vit | MIXED).build_backbone()


@pytest.fixture
def padded():
    pixels = torch.randint(1, 256, (3, 32, 32, 3), dtype=torch.uint8)
    pixels[0, :4] = pixels[0, -4:] = 0
    pixels[1] = 0
    return pixels


def test_its_parts_are_those_of_timms_network_without_the_black_rows(backbone, padded):
    readout = backbone.frozen
    network = timm.create_model("deit_small_patch16_224", img_size=32, patch_size=4, embed_dim=24, depth=3, num_heads=2)
    network.load_state_dict(readout.stem.network.state_dict(), strict=False)
    network.blocks.load_state_dict(readout.blocks.state_dict())
    x = normalise(padded[:1], backbone.architecture.mean, backbone.architecture.std)
    tokens = network._pos_embed(network.patch_embed(x))[:, [0, *range(9, 57)]]
    last = readout.norm(network.blocks(tokens))[0]
    centre = last[1:].view(6, 8, 24)[1:5, 2:6].mean((0, 1))
    parts = F.normalize(torch.stack([last[0], centre, last[1:].std(0)]), dim=1)
    torch.testing.assert_close(backbone.prepare(padded)[0].flatten(), 24**0.5 * parts.flatten(), atol=1e-4, rtol=1e-4)


def test_a_masked_batch_gives_the_features_of_single_images(backbone, padded, monkeypatch):
    single = backbone.prepare(padded)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.testing.assert_close(backbone.prepare(padded), single, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.25)])
def test_the_cached_features_are_those_of_a_prediction(backbone, padded, precision, tolerance):
    fast = FastFrozen(backbone, torch.device("cpu"), precision)
    torch.testing.assert_close(fast(padded), backbone.prepare(padded), atol=tolerance, rtol=0)


def test_the_number_of_threads_changes_no_feature(backbone, padded):
    fast = FastFrozen(backbone, torch.device("cpu"), "fp32")
    alone = fast(padded)
    torch.set_num_threads(2)
    assert torch.equal(fast(padded), alone)


def test_blocks_that_train_cannot_be_read_out(tiny_vit):
    with pytest.raises(UserError, match="trainable-blocks=0"):
        configure(method="fedavg", readout="mixed", **tiny_vit)
