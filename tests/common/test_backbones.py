import json
import shutil

import pytest
import timm
import torch

from fedshift.client_app.frozen_cache import FrozenCache
from fedshift.client_app.site import SimulatedSite
from fedshift.common.errors import UserError
from fedshift.common.models import pretrained
from fedshift.common.models.backbone import build_backbone
from fedshift.common.training.pixels import normalise
from fedshift.datasets.folders import image_files
from fedshift.predict import Predictor
from tests.support.helpers import Traffic, configure, hub_backbone, same


def backbone(**settings):
    return build_backbone(configure(method="source-only", **settings).settings)


def pixels(size):
    return torch.randint(256, (2, size, size, 3), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "size", "mean"), [("dinov2-small", 168, 0.485), ("dinov2-small", 224, 0.485), ("vit-b16", 224, 0.5)]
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
def test_a_divided_resnet_agrees_with_timm():
    oracle = timm.create_model(f"local-dir:{hub_backbone('resnet50')}", pretrained=True, num_classes=0).eval()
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

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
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
        site = SimulatedSite(
            configure(
                data=str(own_digits), image_size=16, clients=2, clients_per_round=2, device="cpu", **tiny_vit, **more
            )
        )
        images = site.images({"plain": torch.arange(9).numpy(), "slanted": torch.arange(3, 8).numpy()}, True)
        return next(images.subset(torch.tensor([12, 0, 9, 3, 13])).in_order()).x

    cold = outputs()
    torch.testing.assert_close(cold, outputs(cache_frozen=False), atol=2e-3, rtol=1e-3)
    computed, compute = [], FrozenCache._compute
    monkeypatch.setattr(FrozenCache, "_compute", lambda self, rows: computed.append(len(rows)) or compute(self, rows))
    assert torch.equal(cold, outputs())
    assert computed == [1, 1]  # one image per domain, to learn the shape


def test_frozen_blocks_never_travel_and_run_once_for_all_models(run, tiny_vit, monkeypatch):
    from fedshift.common.models.backbone import Backbone

    images, prepare = [], Backbone.prepare
    monkeypatch.setattr(Backbone, "prepare", lambda self, x: images.append(len(x)) or prepare(self, x))
    finished = run("fdac", tiny_vit | {"rounds": 1, "augment": "crop"}, intercept=(traffic := Traffic()))
    assert sum(images) == 5 * 24  # two sources, the target, the accuracy and the final scores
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


@pytest.mark.parametrize("name", ["dinov2-small", "resnet50"])
def test_the_paper_preset_completes_a_round_with_real_weights(own_digits, tmp_path, name):
    from fedshift.common.config.resolve import Job
    from fedshift.launch.execute import run_inline
    from fedshift.server_app.observer import Observer

    hub_backbone(name)
    for number, path in enumerate(image_files(own_digits)):
        if number % 6:
            path.unlink()
    config = configure(method="fdac", preset="paper", backbone=name, data=str(own_digits), target="tinted", rounds=1)
    assert (config.settings.image_size, config.settings.trainable_blocks) == (224, "all")
    results = run_inline(Job(config, tmp_path / "run", False), Observer())
    assert (results["status"], results["dropped_replies"]) == ("completed", 0)
    assert results["bytes_up"] > 3 * 80e6
