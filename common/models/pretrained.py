"""Finding pretrained weights, and reading timm's and transformers' layouts of them. Only safetensors are read."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fedshift.common.config.settings import RANDOM_BACKBONE, SCRATCH_BACKBONE
from fedshift.common.errors import UserError, suggest

ALIASES = {
    "vit-s16": "timm/deit_small_patch16_224.fb_in1k",
    "vit-b16": "google/vit-base-patch16-224",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.a1_in1k",
    "dinov2-small": "facebook/dinov2-small",
}
FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


class Architecture(BaseModel, frozen=True):
    """Enough to rebuild a backbone without its source. A saved model carries it."""

    name: str
    arguments: dict[str, Any] = {}
    norm_eps: float | None = None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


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
    """The image size nearest to `size` that a transformer's patches fill. Nothing is downloaded to find it."""
    described = ALIASES.get(backbone, backbone)
    if (config := Path(backbone, "config.json")).is_absolute() and config.is_file():
        described = config.read_text(encoding="utf-8", errors="replace")
    stated = re.search(r'"patch_size":\s*(\d+)', described) or re.search(r"(?:patch|vit[sbl])(\d+)", described)
    patch = int(stated[1]) if stated else 14 if "dinov2" in described else 1
    return patch * max(1, round(size / patch))


def read(backbone: str) -> tuple[Architecture, dict[str, Tensor]]:
    """A backbone's architecture, and its weights under timm's names."""
    folder = locate(backbone)
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        weights = load_file(folder / "model.safetensors")
        if "architecture" in config:
            architecture = Architecture(
                name=config["architecture"],
                arguments=config.get("model_args", {}),
                **{key: value for key, value in config.get("pretrained_cfg", {}).items() if key in ("mean", "std")},
            )
            return architecture, weights
        if config.get("model_type") in ("vit", "dinov2"):
            return _transformers_architecture(config, folder), _timm_names(weights)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"Cannot read the backbone '{backbone}' in {folder}: {error!r}") from error
    raise UserError(f"The backbone '{backbone}' is neither a timm model nor a ViT or DINOv2 of transformers.")


def _bundled(backbone: str) -> Path | None:
    """A server or a site names the backbones of its bundle in FEDSHIFT_BACKBONES."""
    if not (copies := os.environ.get("FEDSHIFT_BACKBONES")):
        return None
    folder = Path(copies, folder_name(backbone))
    return None if _missing_files(folder) else folder


def _missing_files(folder: Path) -> list[str]:
    return [name for name in ("config.json", "model.safetensors") if not (folder / name).is_file()]


def _hub_id(backbone: str) -> str:
    if backbone in ALIASES or "/" in backbone:
        return ALIASES.get(backbone, backbone)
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
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        # The cache comes first, so that a machine which has the weights never calls the hub.
        cached = try_to_load_from_cache(hub_id, "model.safetensors")
        if isinstance(cached, str) and not _missing_files(Path(cached).parent):
            return Path(cached).parent
        folder = Path(snapshot_download(hub_id, allow_patterns=list(FILES)))
    except Exception as error:  # The hub client raises errors of several libraries.
        reason = str(error).strip().partition("\n")[0]
    else:
        if not (missing := _missing_files(folder)):
            return folder
        reason = f"it has no {missing[0]}"
    raise UserError(
        f"Cannot get the backbone '{hub_id}' from the model hub: {reason}\n"
        "Put its config.json and model.safetensors in a folder, and use --set backbone=FOLDER. "
        "In a deployment, `fedshift deploy backbone` puts them into every bundle."
    )


def _transformers_architecture(config: dict[str, Any], folder: Path) -> Architecture:
    dino = config["model_type"] == "dinov2"
    statistics: dict[str, Any] = {} if dino else {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    if (path := folder / "preprocessor_config.json").is_file():
        stated = json.loads(path.read_text(encoding="utf-8"))
        statistics |= {key: stated[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in stated}
    return Architecture(
        name="vit_small_patch14_dinov2" if dino else "vit_base_patch16_224",
        arguments={
            "patch_size": config["patch_size"],
            "embed_dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"],
            "mlp_ratio": config["mlp_ratio"] if dino else config["intermediate_size"] / config["hidden_size"],
        },
        norm_eps=config["layer_norm_eps"],
        **statistics,
    )


_RENAMES = [
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]


def _timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in weights.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if ".attn.query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed
