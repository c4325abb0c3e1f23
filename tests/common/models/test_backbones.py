import json
import shutil

import pytest
import timm
import torch

from fedshift.client_app.loading.frozen_cache import FrozenCache
from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.common.errors import UserError
from fedshift.common.models import pretrained
from fedshift.common.models.backbone import build_backbone
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.training.pixels import normalise
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from tests.support.helpers import PUBLISHED, Traffic, configure, hub_backbone, same


def backbone(**settings):
    return build_backbone(configure(method="source-only", **settings).settings)


def pixels(size):
    return torch.randint(256, (2, size, size, 3), dtype=torch.uint8)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "size", "mean"), [("dinov2-small", 168, 0.485), ("dinov2-base", 224, 0.485), ("vit-b16", 224, 0.5)]
)
@torch.no_grad()
def test_converted_weights_agree_with_transformers(name, size, mean):
    from transformers import AutoModel

    oracle = AutoModel.from_pretrained(hub_backbone(name)).eval()
    ours, images = backbone(backbone=name, image_size=size), pixels(size)
    assert ours.architecture.mean[0] == mean
    expected = oracle(normalise(images, ours.architecture.mean, ours.architecture.std)).last_hidden_state
    x = ours.prepare(images)
    torch.testing.assert_close(ours.trunk.tokens(x), expected, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(ours.trunk(x), expected[:, 0], atol=2e-3, rtol=1e-3)


@torch.no_grad()
@pytest.mark.system
def test_siglip_agrees_with_transformers():
    from transformers import SiglipVisionModel

    oracle = SiglipVisionModel.from_pretrained(hub_backbone("siglip")).eval()
    ours, images = backbone(backbone="google/siglip-base-patch16-224", image_size=224), pixels(224)
    expected = oracle(normalise(images, (0.5,) * 3, (0.5,) * 3))
    x = ours.prepare(images)
    torch.testing.assert_close(ours.trunk(x), expected.pooler_output, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(ours.trunk.tokens(x)[:, 1:], expected.last_hidden_state, atol=2e-3, rtol=1e-3)


def saved_by_timm(folder, name, **arguments):
    """Random weights everywhere, so that no layer can be left out unnoticed."""
    network = timm.create_model(name, **arguments).eval()
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return network


SMALL_VIT = {"depth": 2, "embed_dim": 48}


@pytest.mark.parametrize(
    ("name", "arguments", "size", "blocks"),
    [
        ("convnext_atto", {}, 168, 4),
        ("efficientnet_b0", {}, 168, 7),
        ("swin_tiny_patch4_window7_224", {"depths": [1, 1, 1, 1], "embed_dim": 24}, 224, 4),
        ("vit_base_patch32_clip_224.openai", SMALL_VIT, 224, 2),
        ("vit_base_patch16_siglip_224.webli", SMALL_VIT, 224, 2),
        ("vit_medium_patch16_gap_240", SMALL_VIT, 240, 2),
        ("vit_small_patch16_18x2_224", SMALL_VIT, 224, 2),
        ("mobilenetv3_small_050", {}, 168, 6),
        ("eva02_tiny_patch14_224", SMALL_VIT, 224, 0),
    ],
)
@torch.no_grad()
def test_each_family_agrees_with_timm_at_a_size_that_fits(tmp_path, name, arguments, size, blocks):
    oracle = saved_by_timm(tmp_path, name, **arguments)
    chosen = {"image_size": size} if name.startswith("vit") else {}
    for trainable in ("all", min(blocks, 1), 0):
        settings = configure(method="source-only", preset="cpu", data="x", backbone=str(tmp_path), **chosen).settings
        assert settings.image_size == size
        ours, images = build_backbone(settings.model_copy(update={"trainable_blocks": trainable})), pixels(size)
        x = normalise(images, oracle.pretrained_cfg["mean"], oracle.pretrained_cfg["std"])
        expected = oracle.forward_head(oracle.forward_features(x), pre_logits=True)
        trunk = ours.trunk.eval()
        torch.testing.assert_close(trunk(ours.prepare(images)), expected, atol=1e-4, rtol=1e-3)
        assert len(trunk.blocks) + trunk.frozen_blocks == blocks
        if blocks:
            assert trunk.tokens(ours.prepare(images)).shape == (2, trunk.n_tokens, trunk.width)
            assert trunk.patch_mean(trunk.hidden(ours.prepare(images))[-1]).shape == expected.shape


def test_a_backbone_of_one_size_says_so(tmp_path):
    assert pretrained.fitting_size("swin_tiny_patch4_window7_224.ms_in1k", 168) == 224
    assert pretrained.fitting_size("timm/swinv2_tiny_window8_256.ms_in1k", 168) == 256
    saved_by_timm(tmp_path, "swin_tiny_patch4_window7_224", depths=[1, 1, 1, 1], embed_dim=24)
    with pytest.raises(UserError, match="Use --set image-size=224"):
        backbone(backbone=str(tmp_path), image_size=64)


OWN = """
from torch import nn

def layers():
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.mean, network.std = 0.5, 0.25
    return network

class Whole(nn.Linear):
    def __init__(self):
        super().__init__(3, 8)

    def forward(self, x):
        return super().forward(x.mean((2, 3)))

def maps():
    return nn.Conv2d(3, 8, 3)
"""


@pytest.mark.parametrize(("method", "factory"), [("finetune", "layers"), ("fedridge", "Whole"), ("fedavg", "Whole")])
def test_a_users_own_backbone_trains_and_predicts(run, digits, tmp_path, method, factory):
    (tmp_path / "own.py").write_text(OWN)
    finished = run(method, {"backbone": f"{tmp_path / 'own.py'}:{factory}", "trainable-blocks": 0})
    predictor = Predictor(finished.folder)
    assert predictor.backbone.architecture.std == ((0.25,) * 3 if factory == "layers" else (0.229, 0.224, 0.225))
    assert len(predictor.predict(image_files(digits / "tinted"))) == 24


@pytest.mark.parametrize(
    ("method", "factory", "message"),
    [
        ("finetune", "Whole", "finetune needs a backbone with tokens"),
        ("fdac", "Whole", "fdac needs a backbone with blocks"),
        ("fedavg", "maps", r"must give a \(batch, features\) tensor"),
        ("fedavg", "absent", "Cannot make the backbone"),
    ],
)
def test_a_backbone_that_lacks_what_is_needed_is_named(tmp_path, method, factory, message):
    (tmp_path / "own.py").write_text(OWN)
    config = configure(method=method, backbone=f"{tmp_path / 'own.py'}:{factory}", trainable_blocks="all")
    with pytest.raises(UserError, match=message):
        config.build(("a", "b"))


@pytest.mark.parametrize(("precision", "tolerance"), [("plain", 1e-5), ("fp32", 1e-5), ("bf16", 0.1)])
def test_fast_frozen_blocks_agree_and_do_not_depend_on_the_batch(tiny_vit, precision, tolerance):
    ours, images = backbone(image_size=16, **tiny_vit), torch.cat([pixels(16) for _ in range(4)])
    fast = FastFrozen(ours, torch.device("cpu"), precision)
    torch.testing.assert_close(fast(images).float(), ours.prepare(images), atol=tolerance, rtol=tolerance)
    assert torch.equal(fast(images)[3:5], fast(images[3:5]))


@torch.no_grad()
@pytest.mark.system
def test_a_divided_resnet_agrees_with_timm():
    oracle = timm.create_model("resnet50", checkpoint_path=f"{hub_backbone('resnet50')}/model.safetensors").eval()
    oracle.reset_classifier(0)
    ours, images = backbone(backbone="resnet50", image_size=100), pixels(100)
    expected = oracle(normalise(images, ours.architecture.mean, ours.architecture.std))
    torch.testing.assert_close(ours.trunk.eval()(ours.prepare(images)), expected)
    assert ours.trunk.tokens(ours.prepare(images)).shape == (2, ours.trunk.n_tokens, 2048)


@pytest.mark.parametrize(
    ("alias", "name", "blocks"), [("vit-s16", "deit_small_patch16_224", 12), ("resnet101", "resnet101.a1_in1k", 33)]
)
@torch.no_grad()
def test_the_papers_other_backbones_load_from_a_folder_that_timm_saved(tmp_path, alias, name, blocks):
    assert pretrained.ALIASES[alias] == timm.get_pretrained_cfg(name).hf_hub_id
    oracle = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(oracle, tmp_path, safe_serialization=True)
    ours, images = backbone(backbone=str(tmp_path), image_size=224, trainable_blocks="all"), pixels(224)
    oracle.reset_classifier(0)
    assert len(ours.trunk.blocks) == blocks
    torch.testing.assert_close(
        ours.trunk.eval()(ours.prepare(images)), oracle(ours.prepare(images)), atol=1e-4, rtol=1e-3
    )


def test_a_backbone_that_cannot_be_had_is_an_error(tmp_path, tiny_vit, monkeypatch):
    def unreachable(*arguments, **more):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.model_info", unreachable)
    folder = shutil.copytree(tiny_vit["backbone"], tmp_path / "deeper")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"]["depth"] = 5
    (folder / "config.json").write_text(json.dumps(config))
    for settings, message in [
        ({"backbone": "nobody/nothing"}, "Cannot get the backbone 'nobody/nothing'.*no route"),
        ({"backbone": "resnet5O"}, "Did you mean 'resnet50'"),
        ({"backbone": str(tmp_path)}, r"lacks config\.json"),
        ({"backbone": str(folder), "image_size": 16}, "do not fit"),
        (tiny_vit | {"image_size": 18}, "not a multiple of 4"),
        (tiny_vit | {"image_size": 16, "trainable-blocks": 5}, "has 4 blocks"),
    ]:
        with pytest.raises(UserError, match=message):
            backbone(**settings)


def test_cached_and_uncached_frozen_blocks_agree_and_each_image_is_computed_once(own_digits, tiny_vit, monkeypatch):
    def outputs(**more):
        site = SimulatedRuntime(
            configure(
                data=str(own_digits), image_size=16, clients=2, clients_per_round=2, device="cpu", **tiny_vit, **more
            )
        )
        images = site.images({"plain": torch.arange(9).numpy(), "slanted": torch.arange(3, 8).numpy()}, True)
        return next(images.subset(torch.tensor([12, 0, 9, 3, 13])).in_order()).x

    cold = outputs(cache_precision="fp32")
    torch.testing.assert_close(cold, outputs(cache_frozen=False), atol=2e-3, rtol=1e-3)
    computed, compute = [], FrozenCache._compute
    monkeypatch.setattr(FrozenCache, "_compute", lambda self, rows: computed.append(len(rows)) or compute(self, rows))
    assert torch.equal(cold, outputs(cache_precision="fp32"))
    assert computed == [1]  # one blank image, to learn the shape


def test_frozen_blocks_never_travel_and_run_once_for_all_models(run, tiny_vit, monkeypatch):
    from fedshift.common.models.backbone import Backbone

    images, prepare = [], Backbone.prepare
    monkeypatch.setattr(Backbone, "prepare", lambda self, x: images.append(len(x)) or prepare(self, x))
    finished = run(
        "fdac",
        tiny_vit | PUBLISHED | {"rounds": 1, "augment": "crop", "evidence": False},
        intercept=(traffic := Traffic()),
    )
    assert sum(images) == 2 + 5 * 24  # the trial, two sources, the target, the accuracy and the final scores
    names = {name for _, down, up in traffic for record in (*down.values(), *up.values()) for name in record}
    assert {".".join(name.split(".")[1:3]) for name in names if name.startswith("trunk")} == {
        "blocks.0",
        "blocks.1",
        "norm.weight",
        "norm.bias",
    }
    assert same(finished.model("frozen"), backbone(image_size=16, **tiny_vit).frozen.state_dict())


def test_predicting_needs_no_backbone_source(run, tiny_vit, digits, tmp_path):
    copied = shutil.copytree(tiny_vit["backbone"], tmp_path / "vit")
    finished = run("fdac", tiny_vit | {"backbone": str(copied), "cache-frozen": False})
    shutil.rmtree(copied)
    predictions = Predictor(finished.folder).predict(image_files(digits / "tinted"))
    accuracy = 100 * sum(p.label == p.path.parent.name for p in predictions) / len(predictions)
    assert accuracy == pytest.approx(finished.results["target_accuracy"])


@pytest.mark.system
@pytest.mark.parametrize("name", ["dinov2-small", "resnet50"])
def test_the_paper_preset_completes_a_round_with_real_weights(own_digits, tmp_path, name):
    from fedshift.common.config.resolve import Job
    from fedshift.launch.execute import run_inline
    from fedshift.server_app.reporting.observer import Observer

    hub_backbone(name)
    for number, path in enumerate(image_files(own_digits)):
        if number % 6:
            path.unlink()
    config = configure(method="fdac", preset="paper", backbone=name, data=str(own_digits), target="tinted", rounds=1)
    assert (config.settings.image_size, config.settings.trainable_blocks) == (224, "all")
    results = run_inline(Job(config, tmp_path / "run", False), Observer())
    assert (results["status"], results["dropped_replies"]) == ("completed", 0)
    assert results["bytes_up"] > 3 * 80e6
