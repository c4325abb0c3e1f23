import pytest
import torch

from fedshift.common.errors import UserError
from fedshift.common.models.fast_frozen import FastFrozen
from tests.support.helpers import configure, hub_backbone

CPU = torch.device("cpu")


def pixels(side):
    """Their first rows are black, as padding is."""
    images = torch.randint(256, (2, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images[:, : side // 8] = 0
    return images


def test_beside_a_resnet10_the_frozen_features_are_those_of_random_filters():
    paired = configure(method="fedavg", copy_size=16, image_size=32, backbone_width=4).build_backbone()
    filters = configure(method="fedridge", image_size=32, backbone_width=64).build_backbone()
    x = paired.prepare(pixels(32))
    assert paired.trunk.layout.frozen_features(x).equal(filters.prepare(pixels(32)).flatten(1))
    assert paired.trunk.layout.copy_input(x).shape == (2, 3, 16, 16)
    assert paired.trunk(x).shape == (2, 512 + 32)


def test_the_cache_tells_the_copys_sizes_apart():
    backbones = [configure(method="fedtune", copy_size=side).build_backbone() for side in (8, 16)]
    assert backbones[0].fingerprint != backbones[1].fingerprint


def test_a_presets_copy_is_no_larger_than_the_image():
    assert configure(method="fedtune", image_size=24).settings.copy_size == 24


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"copy_size": 64, "image_size": 32}, "from 8 to image-size=32"),
        ({"copy_size": 4}, "from 8 to"),
        ({"backbone": "random-conv"}, "no weights that a copy could train"),
        ({"trainable_blocks": 0}, "Set trainable-blocks"),
    ],
)
def test_a_copy_that_cannot_train_is_refused(settings, reason):
    with pytest.raises(UserError, match=reason):
        configure(method="fedtune", **settings)


@pytest.mark.system
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("blocks", ["all", 2])
def test_beside_a_transformer_they_are_the_readouts_own_to_the_bit(precision, blocks):
    hub_backbone("dinov2-small")
    paired = configure(method="fedtune", data="images", trainable_blocks=blocks).build_backbone()
    alone = configure(method="fedridge", data="images").build_backbone()
    x = FastFrozen(paired, CPU, precision)(pixels(224))
    assert paired.trunk.layout.frozen_features(x).equal(FastFrozen(alone, CPU, precision)(pixels(224)).flatten(1))
    assert paired.trunk.layout.copy_input(x).shape[1:] == ((3, 112, 112) if blocks == "all" else (65, 384))
