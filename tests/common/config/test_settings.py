import re
import tomllib

import pytest

from fedshift.common.config.options import keys_of
from fedshift.common.config.request import Request, from_run_config, gather, parse_assignments, read_config
from fedshift.common.config.resolve import plan, resolve
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.method import IncrementalMethod, Sent
from fedshift.common.models.pretrained import locate
from fedshift.common.storage.run_folder import RunFolder
from fedshift.strategies import find_method, method_references
from tests.support.helpers import ROOT, configure
from tests.support.inputs import cli, tree


def test_paper_preset_has_the_reffil_papers_numbers():
    office = configure(method="reffil", preset="paper", dataset="office-caltech10", data="/images")
    s = office.settings
    assert (s.rounds, s.local_epochs, s.lr, s.image_size, s.batch_size, s.momentum) == (30, 20, 0.06, 32, 64, 0.9)
    assert (s.clients, s.clients_per_round, s.new_clients, s.transition) == (10, 5, 1, 0.8)
    assert (s.backbone, s.backbone_width, s.token_width, s.clip_norm) == ("resnet10", 64, 256, 0)
    assert s.domains == ("amazon", "caltech", "webcam", "dslr")
    assert (office.options.tau, office.options.tau_min, office.options.gamma, office.options.beta) == (
        0.9,
        0.3,
        0.1,
        0.05,
    )
    s = configure(method="reffil", preset="paper", dataset="pacs", data="/images").settings
    assert (s.clients, s.clients_per_round, s.new_clients, s.lr, s.image_size) == (20, 10, 2, 0.03, 224)


def test_adaptation_presets():
    paper = configure(method="fdac", preset="paper", dataset="pacs", data="/images")
    s = paper.settings
    assert (s.backbone, s.trainable_blocks, s.image_size, s.rounds, s.lr) == ("vit-s16", "all", 224, 70, 1e-3)
    assert (s.target_lr, s.target_backbone_lr_scale, s.backbone_lr_scale) == (1e-2, 0.1, 1)
    assert (paper.options.lambda1, paper.options.lambda2, paper.options.lambda_t) == (1, 1, 1)
    cpu = configure(method="fdac", dataset="pacs", data="/images").settings
    assert (cpu.backbone, cpu.trainable_blocks, cpu.augment) == ("facebook/dinov2-small", 2, "none")
    assert configure(method="fdac").settings.backbone == "resnet10"


def test_released_variant_brings_its_weights_unless_they_are_given():
    options = configure(method="fdac", variant="released", lambda2="0.5").options
    assert (options.lambda1, options.lambda2, options.lambda_t) == (0.05, 0.5, 0.1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"local-epoch": 1}, "Did you mean 'local-epochs'"),
        ({"dcpl": False}, "Did you mean 'dpcl'"),
        ({"options": {"cdpa": False}}, "Did you mean 'cdap'"),
        ({"method": "refil"}, "Did you mean 'reffil'"),
        ({"dataset": "office-caltech"}, "Did you mean 'office-caltech10'"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
        ({"rounds": "0"}, "rounds='0'.*greater than or equal to 1"),
        ({"lr": "nan"}, "lr='nan'"),
        ({"gpl": "maybe"}, "gpl='maybe'"),
        ({"retain": "some"}, "'previous', 'none' or 'all'"),
        ({"target": "plain"}, "does not apply to reffil"),
        ({"clients": 2, "clients-per-round": 3}, "more than clients=2"),
        ({"domains": "plain,plain"}, "named twice"),
        ({"dataset": "pacs"}, "needs --data"),
        ({"dataset": "demo", "data": "/images"}, "brings its own images"),
        ({"method": "fada"}, "allow-per-image=true"),
        ({"method": "fdac", "variant": "released", "augmentation": "mixup"}, "needs variant=paper"),
    ],
)
def test_bad_settings_are_explained(values, message):
    with pytest.raises(UserError, match=message):
        configure(**values)


def test_flags_override_the_file_whose_paths_are_relative_to_it(tmp_path):
    (tmp_path / "c.toml").write_text(
        '\ufeffdata = "images"\nlocal_epochs = 7\nrounds = 3\ncdap = false', encoding="utf-8"
    )
    config = resolve(
        gather(tmp_path / "c.toml", parse_assignments(["rounds=4", "gpl=False"]), None, False), find_method
    )
    assert (config.settings.data, config.settings.dataset) == (str(tmp_path / "images"), "folder")
    assert (config.settings.local_epochs, config.settings.rounds) == (7, 4)
    assert (config.options.cdap, config.options.gpl, config.options.dpcl) == (False, False, True)


@pytest.mark.parametrize(("text", "message"), [("rounds = ", "not valid TOML"), ("format-version = 3", "Upgrade")])
def test_unreadable_config_files(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_config(tmp_path / "c.toml")


@pytest.mark.parametrize("method", method_references())
@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_a_written_config_resolves_to_itself(tmp_path, method, preset):
    config = configure(method=method, preset=preset, allow_per_image=True)
    RunFolder(tmp_path).write_config(config.as_table())
    assert resolve(gather(tmp_path / "config.toml", {}, None, False), find_method) == config


def test_resume_refuses_changes_that_would_alter_the_result(tmp_path):
    RunFolder(tmp_path).write_config(configure(rounds=3).as_table())
    assert plan(gather(None, {"engine": "inline"}, tmp_path, True), find_method).config.settings.rounds == 3
    for change, message in [({"rounds": 4}, "rounds was 3, not 4"), ({"gpl": False}, "gpl was True")]:
        with pytest.raises(UserError, match=message):
            plan(gather(None, change, tmp_path, True), find_method)
    with pytest.raises(UserError, match="no run to resume"):
        gather(None, {}, tmp_path / "elsewhere", True)


def test_a_preset_that_a_full_config_would_mask_is_refused():
    with pytest.raises(UserError, match="no effect"):
        resolve(Request([configure().as_table(), {"preset": "paper"}]), find_method)


def test_flower_run_config_is_unset_by_default_and_reaches_every_setting():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert declared.keys() - keys_of(Settings) == {"config", "out", "resume", "set"}
    assert resolve(from_run_config(declared, ROOT), find_method) == configure(engine="ray")
    given = declared | {"method": "fdac", "seed": 0, "rounds": 3, "set": "blocks=3,4 momentum=0.5, tau=0.1"}
    expected = configure(method="fdac", rounds=3, blocks="3,4", momentum=0.5, tau=0.1, engine="ray")
    assert resolve(from_run_config(given, ROOT), find_method) == expected


def test_every_setting_is_documented():
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    keys = keys_of(Settings).union(*(keys_of(find_method(name).options) for name in method_references()))
    assert [key for key in sorted(keys) if f"`{key}`" not in pages and f"`{key}=" not in pages] == []


def test_defaults_give_way_to_what_the_user_chose(tiny_vit):
    assert configure(data="/images", clients=2, new_clients=1).settings.clients_per_round == 2
    assert configure(engine="deployment", clients_per_round=30).settings.clients_per_round == 30
    sizes = {"vit-b16": 160, "vit-s16": 160, "vit_base_patch32_224": 160, "dinov2-small": 224, "resnet18": 168}
    for backbone, size in (sizes | {tiny_vit["backbone"]: 168}).items():
        assert configure(method="fdac", data="/images", backbone=backbone).settings.image_size == size


@pytest.mark.parametrize("count", [2, 3, 10])
@pytest.mark.runs
def test_the_advice_for_few_images_works_when_followed(tmp_path, count):
    words = ["run", "--engine", "inline", "--data", tree(tmp_path / "data", "{site}/{label}/{n}.png", count)]
    words += ["--method", "finetune", "--set", "rounds=1", "--out", tmp_path / "run"]
    advice = re.search(r"--set clients=.*", cli(*words).stderr)[0]
    assert cli(*words, *advice.split()).exit_code == 0
    assert advice in cli("data", "check", tmp_path / "data").stdout
    assert cli("data", "check", tmp_path / "data", "--set", "clients=20").exit_code == 2


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        ({"method": "fedridge", "ridge": "1e-30"}, "1e-09"),
        ({"method": "fedridge", "expansion": 16384}, "8192"),
        ({"method": "fedridge", "backbone-width": 20000}, "1024"),
        ({"backbone-width": 1000}, "512"),
        ({"lr": "1e40"}, "1000"),
        ({"clients": 1000000}, "100000"),
        ({"prompt-length": 10**9}, "1000"),
        ({"method": "fedewc", "ewc-weight": "1e40"}, r"1e\+30"),
    ],
)
def test_excess_is_refused_with_the_limit_but_a_stored_run_still_opens(tmp_path, values, limit):
    with pytest.raises(UserError, match=f"the limit of {limit}"):
        plan(Request([values]), find_method)
    RunFolder(tmp_path).write_config(configure(**values).as_table())
    assert plan(gather(None, {}, tmp_path, True), find_method).resume


def test_a_timm_name_without_weights_says_so():
    with pytest.raises(UserError, match="no pretrained weights for 'resnet200'"):
        locate("resnet200")


@pytest.mark.parametrize("name", ["metrics", "config"])
def test_a_record_cannot_take_one_of_our_names(name):
    method = type("Clashing", (IncrementalMethod,), {"sends": {name: Sent("anything")}})
    with pytest.raises(UserError, match=f"declares a record '{name}'"):
        resolve(Request([{}]), lambda reference: method)
