"""Finding pretrained weights, and reading timm's and transformers' layouts of them. Only safetensors are read."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fedshift.common.config.settings import RANDOM_BACKBONE, SCRATCH_BACKBONE, is_pretrained
from fedshift.common.errors import UserError, suggest
from fedshift.common.models.architecture import Architecture
from fedshift.common.models.transformers_layout import MODEL_TYPES, architecture_of, with_timm_names
from fedshift.common.plugins.references import file_of

ALIASES = {
    "vit-s16": "timm/deit_small_patch16_224.fb_in1k",
    "vit-b16": "google/vit-base-patch16-224",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
    "dinov2-small": "facebook/dinov2-small",
    "dinov2-base": "facebook/dinov2-base",
    "siglip": "google/siglip-base-patch16-224",
}
FILES = ("config.json", "preprocessor_config.json", "model.safetensors")  # The weights are fetched last.
_NEEDED = ("config.json", "model.safetensors")


def locate(backbone: str) -> Path:
    """The folder that holds a backbone's config.json and model.safetensors; downloaded if need be."""
    folder = Path(backbone)
    if not folder.is_absolute():
        return _bundled(backbone) or _download(_hub_id(backbone))
    if missing := _missing_files(folder):
        raise UserError(f"The backbone folder {folder} lacks {' and '.join(missing)}.")
    return folder


def folder_name(backbone: str) -> str:
    """What a copy of the backbone is called in a bundle."""
    return Path(backbone).name if Path(backbone).is_absolute() else _hub_id(backbone).replace("/", "--")


def fitting_size(backbone: str, size: int) -> int:
    """The image size nearest to `size` that the backbone takes. Nothing is downloaded to find it."""
    if file_of(backbone) or not is_pretrained(backbone):
        return size
    config = _local_config(backbone)
    name = config.get("architecture", "") if config else ALIASES.get(backbone, backbone).removeprefix("timm/")
    if name and backbone not in ALIASES and "/" not in name and (fixed := fixed_size(name)):
        return fixed
    stated = config.get("vision_config") or config.get("model_args") or config
    patch = stated.get("patch_size") or _patch_named(name)
    return patch * max(1, round(size / patch))


def is_dinov2(backbone: str) -> bool:
    """Nothing is downloaded to find out."""
    if config := _local_config(backbone):
        return config.get("model_type") == "dinov2"
    return ALIASES.get(backbone, backbone).startswith("facebook/dinov2-")


def _local_config(backbone: str) -> dict[str, Any]:
    """Empty unless the backbone is a folder with a readable config.json. `read` says what is wrong with any other."""
    with suppress(OSError, ValueError):
        if Path(backbone).is_absolute():
            return dict(json.loads(Path(backbone, "config.json").read_bytes()))
    return {}


def _patch_named(name: str) -> int:
    named = re.search(r"(?:patch|vit[sbl])(\d+)", name)
    if named:
        return int(named[1])
    return 14 if "dinov2" in name else 1


def is_resizable(name: str) -> bool:
    """Whether this timm network is a plain vision transformer, whose position embeddings we fit to the image."""
    import timm  # slow to import, and runs from scratch do without it

    return bool(timm.models.is_model_in_modules(name, ["vision_transformer", "deit"]))


def fixed_size(name: str) -> int | None:
    """The one image size of a timm network that takes no other."""
    import timm

    described = timm.get_pretrained_cfg(name if timm.models.is_model_pretrained(name) else name.partition(".")[0])
    is_fixed = described and described.fixed_input_size and not is_resizable(name)
    return described.input_size[-1] if is_fixed else None


def read(backbone: str) -> tuple[Architecture, dict[str, Tensor]]:
    """A backbone's architecture, and its weights under timm's names."""
    folder = locate(backbone)
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        weights = load_file(folder / "model.safetensors")
        if "architecture" in config:
            return _timm_architecture(config), weights
        if config.get("model_type") in MODEL_TYPES:
            return architecture_of(config, _preprocessor(folder)), with_timm_names(weights)
    except UserError as error:
        raise UserError(f"The backbone '{backbone}' cannot be used: {error}.") from None
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"Cannot read the backbone '{backbone}' in {folder}: {error!r}") from error
    raise UserError(
        f"The backbone '{backbone}' is neither a timm model nor a ViT, DINOv2 or SigLIP of transformers. "
        "Any other network can be given as backbone=my_file.py:factory."
    )


def _preprocessor(folder: Path) -> dict[str, Any]:
    if not (path := folder / "preprocessor_config.json").is_file():
        raise UserError(f"{path} is missing, and only that says how its images are normalised. Copy it from the model")
    return json.loads(path.read_text(encoding="utf-8"))


def _timm_architecture(config: dict[str, Any]) -> Architecture:
    """A network for grey images becomes one for colours. What the file leaves out is as timm has it for that name."""
    import timm

    name = config["architecture"]
    arguments = {key: value for key, value in config.get("model_args", {}).items() if (key, value) != ("in_chans", 1)}
    stated = config.get("pretrained_cfg", config)  # Older files have its keys at the top.
    if stated.get("fixed_input_size") and not is_resizable(name):
        arguments = arguments | {"img_size": stated["input_size"][-1]}
    usual = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    mean, std = (stated.get(key, getattr(usual, key)) for key in ("mean", "std"))
    if arguments.get("in_chans", 3) != 3 or not {len(mean), len(std)} <= {1, 3}:
        raise UserError("it takes images with other channels than grey or RGB")
    return Architecture(name=name, arguments=arguments, mean=_for_rgb(mean), std=_for_rgb(std))


def _for_rgb(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(values) * (3 // len(values))


def _bundled(backbone: str) -> Path | None:
    """A server or a site names the backbones of its bundle in FEDSHIFT_BACKBONES."""
    if not (copies := os.environ.get("FEDSHIFT_BACKBONES")):
        return None
    folder = Path(copies, folder_name(backbone))
    return None if _missing_files(folder) else folder


def _missing_files(folder: Path) -> list[str]:
    return [name for name in _NEEDED if not (folder / name).is_file()]


def _hub_id(backbone: str) -> str:
    if backbone in ALIASES or "/" in backbone:
        return ALIASES.get(backbone, backbone)
    if backbone.endswith(".py"):
        raise UserError(f"Name the function too, as in {backbone}:factory.")
    import timm

    try:
        hub_id = timm.get_pretrained_cfg(backbone, allow_unregistered=False).hf_hub_id
    except RuntimeError as error:
        raise UserError(
            f"Unknown backbone '{backbone}'. {suggest(backbone, [*ALIASES, SCRATCH_BACKBONE, RANDOM_BACKBONE])} "
            "A timm name, a hub name (owner/model) or a folder also works."
        ) from error
    if not hub_id:
        raise UserError(
            f"timm has no pretrained weights for '{backbone}'. Choose another, or give a folder of your own."
        )
    return str(hub_id)


def _download(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    try:
        # The cache comes first, so that a machine which has the weights never calls the hub.
        cached = try_to_load_from_cache(hub_id, "model.safetensors")
        if isinstance(cached, str) and not _missing_files(Path(cached).parent):
            return Path(cached).parent
        # Files are asked for by name, since some mirrors of the hub cannot list a folder.
        offered = {file.rfilename for file in model_info(hub_id).siblings or []}
        fetched = {name: Path(hf_hub_download(hub_id, name)) for name in FILES if name in offered}
    except Exception as error:  # The hub client raises errors of several libraries.
        reason = str(error).strip().partition("\n")[0]
    else:
        if not (missing := [name for name in _NEEDED if name not in fetched]):
            return fetched["model.safetensors"].parent
        reason = f"it has no {missing[0]}"
    raise UserError(
        f"Cannot get the backbone '{hub_id}' from the model hub: {reason}\n"
        "Choose one of these:\n"
        "  Put its config.json, model.safetensors and any preprocessor_config.json in a folder, "
        "and use --set backbone=FOLDER.\n"
        "  In a deployment, let `fedshift deploy backbone` put them into every bundle.\n"
        f"  Do without, and expect a worse model: --set backbone={RANDOM_BACKBONE} for a closed-form method, "
        f"or backbone={SCRATCH_BACKBONE} to train from scratch."
    )
