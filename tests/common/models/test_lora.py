"""Low-rank adapters: only they train and travel, and a finished model has them merged."""

import copy
from pathlib import Path

import pytest
import torch

import fedshift
from fedshift.common.errors import UserError
from fedshift.common.models.lora import add_adapters, merged
from fedshift.model.predict import Predictor
from fedshift.strategies import find_method, method_references
from tests.support.helpers import QUICK_OPTIONS, Traffic, configure, go_on, halves, jittered, raising_in_round, same
from tests.support.sites import ONE_EACH

GRADIENT = [name for name in method_references() if not find_method(name).server.closed_form and name != "fedbn"]


def test_adapters_start_as_nothing_and_merge_into_the_same_function(tiny_vit):
    _, client = halves("fedavg", tiny_vit)
    plain = client.model
    adapted = copy.deepcopy(plain)
    add_adapters(adapted.trunk, 3)
    assert torch.equal(client.data.outputs(adapted), client.data.outputs(plain))
    adapted.load_state_dict(jittered(adapted.state_dict(), 0.2))
    plain.load_state_dict(merged(adapted.state_dict()))
    torch.testing.assert_close(client.data.outputs(adapted), client.data.outputs(plain))


@pytest.mark.parametrize("method", GRADIENT)
def test_only_adapters_travel_and_the_finished_model_has_none(run, tiny_vit, digits, method):
    settings = tiny_vit | {"lora-rank": 2, "allow-per-image": True, "rounds": 1, **QUICK_OPTIONS.get(method, {})}
    finished = run(method, settings, intercept=(traffic := Traffic()))
    travelled = {name for _, down, up in traffic for record in (*down.values(), *up.values()) for name in record}
    assert any(name.endswith("qkv.lora_up") for name in travelled)
    assert not any(name.endswith("qkv.weight") for name in travelled)
    assert not any("lora" in name for name in finished.weights)
    assert Predictor(finished.folder, site="plain").probabilities(sorted(digits.glob("plain/0/*"))).isfinite().all()


def test_the_merged_model_has_the_runs_scores_and_a_change_of_that_rank(run, tiny_vit, tmp_path):
    settings = tiny_vit | {"lora-rank": 2, "lr": 0.3}
    finished = run("fedavg", settings)
    scores = fedshift.load(finished.folder).evaluate()["overall"]
    assert scores["confusion"] == finished.results["evaluation"]["overall"]["confusion"]
    name = "trunk.blocks.0.attn.qkv.weight"
    change = finished.weights[name] - halves("fedavg", tiny_vit)[0].weights[name]
    assert torch.linalg.matrix_rank(change, atol=1e-6) == 2
    with pytest.raises(KeyboardInterrupt):
        run("fedavg", settings, out=tmp_path / "cut", intercept=raising_in_round(2, KeyboardInterrupt()))
    assert same(finished.weights, go_on(None, tmp_path / "cut", resume=True).weights)


def test_real_sites_keep_the_merged_model_of_a_masked_run(sites, tiny_vit):
    federation = sites(ONE_EACH).with_keys(backbones=str(Path(tiny_vit["backbone"]).parent))
    finished = federation.run("fedavg", tiny_vit | {"lora-rank": 2, "secure-aggregation": True})
    (kept,) = (federation.folder / "plain/runs").iterdir()
    torch.testing.assert_close(Predictor(kept).model.state_dict(), finished.weights, check_stride=False)


def test_a_rank_alone_is_enough_and_what_has_no_use_for_one_is_refused():
    for method in ("fedavg", "fdac"):
        settings = configure(method=method, data="/images", lora_rank=8).settings
        assert (settings.trainable_blocks, settings.readout, settings.backbone_lr_scale) == (2, "last", 1)
    with pytest.raises(UserError, match="no gradient step"):
        configure(method="fedridge", data="/images", lora_rank=8)
    with pytest.raises(UserError, match="needs a vision transformer"):
        halves("fedavg", {"lora-rank": 8})
