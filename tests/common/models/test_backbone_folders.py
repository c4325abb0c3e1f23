"""What a backbone's folder says is followed or refused, and a backbone is tried before a run starts."""

import json

import numpy as np
import pytest
import timm
import torch

from fedshift.common.errors import UserError
from fedshift.common.models.backbone import build_backbone
from fedshift.common.models.trial import try_backbone
from tests.support.helpers import configure, same

SIZE = 16
IMAGES = np.random.default_rng(0).integers(256, size=(2, SIZE, SIZE, 3), dtype=np.uint8)


def settings_for(backbone, blocks="all"):
    return configure(method="source-only", backbone=str(backbone), image_size=SIZE, trainable_blocks=blocks).settings


@torch.no_grad()
def features_of(folder, images):
    backbone = build_backbone(settings_for(folder))
    return backbone.trunk.eval()(backbone.prepare(torch.from_numpy(images)))


def saved_by_transformers(folder, hidden_act="gelu", **preprocessing):
    import transformers

    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.ViTConfig(
        image_size=SIZE, patch_size=4, hidden_act=hidden_act, initializer_range=0.3, **shape
    )
    network = transformers.ViTModel(config, add_pooling_layer=False).eval()
    processor = transformers.ViTImageProcessor(size={"height": SIZE, "width": SIZE}, **preprocessing)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network, processor


@pytest.mark.runs
@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"do_normalize": False},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
        {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0},
        {"hidden_act": "quick_gelu"},
        {"hidden_act": "relu"},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_folder_of_transformers_gives_the_features_that_transformers_gives(tmp_path, stated):
    network, processor = saved_by_transformers(tmp_path, **stated)
    expected = network(**processor(list(IMAGES), return_tensors="pt")).last_hidden_state[:, 0]
    torch.testing.assert_close(features_of(tmp_path, IMAGES), expected, atol=1e-4, rtol=1e-3)


def amend(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.runs
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), r"preprocessor_config\.json is missing"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{}"), "must state image_mean"),
        (
            lambda folder: amend(folder / "preprocessor_config.json", do_flip_channel_order=True),
            "do_flip_channel_order",
        ),
        (lambda folder: amend(folder / "config.json", hidden_act="mish"), "hidden_act is 'mish'"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, change, message):
    saved_by_transformers(tmp_path)
    change(tmp_path)
    with pytest.raises(UserError, match=message):
        build_backbone(settings_for(tmp_path))


def saved_by_timm(folder, name, arguments, **stated):
    network = timm.create_model(name, num_classes=0, **arguments).eval()
    network.pretrained_cfg |= stated
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return network


SMALL_VIT = {"img_size": SIZE, "patch_size": 4, "depth": 2, "embed_dim": 24}


@pytest.mark.parametrize(("name", "arguments"), [("vit_tiny_patch16_224", SMALL_VIT), ("test_resnet", {})])
@torch.no_grad()
def test_a_network_for_grey_images_gives_timms_features(tmp_path, name, arguments):
    network = saved_by_timm(tmp_path, name, arguments | {"in_chans": 1}, mean=(0.4,), std=(0.2,))
    grey = IMAGES[..., :1]
    expected = network((torch.from_numpy(grey).permute(0, 3, 1, 2) / 255 - 0.4) / 0.2)
    torch.testing.assert_close(features_of(tmp_path, grey.repeat(3, axis=3)), expected, atol=1e-4, rtol=1e-3)


def test_a_network_for_other_channels_is_refused(tmp_path):
    saved_by_timm(tmp_path, "vit_tiny_patch16_224", SMALL_VIT | {"in_chans": 4})
    with pytest.raises(UserError, match="other channels than grey or RGB"):
        build_backbone(settings_for(tmp_path))


def test_a_folder_of_timm_that_states_no_normalisation_gets_timms_own_for_that_network(tmp_path):
    saved_by_timm(tmp_path, "vit_tiny_patch16_224", SMALL_VIT)
    amend(tmp_path / "config.json", pretrained_cfg={})
    assert build_backbone(settings_for(tmp_path)).architecture.mean == (0.5, 0.5, 0.5)


OWN = """
from torch import nn

class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        features = self.norm(self.layer(x.mean((2, 3))))
        return self.in_training(features) if self.training else features

    def in_training(self, features):
        return nn.functional.dropout(features)

class Auxiliary(Sound):
    def in_training(self, features):
        return features, features

class Narrower(Sound):
    def in_training(self, features):
        return features[:, :4]

class InPlace(Sound):
    def in_training(self, features):
        return features.sigmoid().mul_(2)
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("Auxiliary", "gives a tuple in training mode"),
        ("Narrower", r"shape \(2, 4\)"),
        ("InPlace", "inplace operation"),
    ],
)
def test_a_backbone_that_fails_only_in_training_stops_the_run_at_its_start(run, own, tmp_path, factory, message):
    with pytest.raises(UserError, match=message):
        run("fedavg", {"backbone": f"{own}:{factory}", "trainable-blocks": "all"}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_such_a_backbone_serves_when_frozen(run, own):
    assert run("fedavg", {"backbone": f"{own}:Auxiliary", "trainable-blocks": 0}).results["status"] == "completed"


def test_the_trial_changes_neither_the_backbone_nor_later_random_numbers(own):
    settings = settings_for(f"{own}:Sound")
    backbone = build_backbone(settings)
    before = {name: tensor.clone() for name, tensor in backbone.trunk.state_dict().items()}
    generator = torch.get_rng_state()
    try_backbone(backbone, settings)
    assert same(before, backbone.trunk.state_dict())
    assert torch.equal(generator, torch.get_rng_state())
