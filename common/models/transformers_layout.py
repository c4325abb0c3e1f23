"""Reading a ViT, DINOv2 or SigLIP that the transformers library saved, as the timm network of the same form."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedshift.common.errors import UserError
from fedshift.common.models.architecture import Architecture

_TIMM_NETWORKS = {
    "vit": "vit_base_patch16_224",
    "dinov2": "vit_small_patch14_dinov2",
    "siglip": "vit_base_patch16_siglip_224",
}
MODEL_TYPES = tuple(_TIMM_NETWORKS)
# SigLIP's config.json leaves out the values that its base model has.
_SIGLIP_BASE = {
    "patch_size": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
# From transformers' names to timm's. None is timm's default.
_ACTIVATIONS = {
    "gelu": None,
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Of a preprocessor's steps, these follow the file or the settings `image-size`, `fit` and `augment`.
_KNOWN_STEPS = {"do_normalize", "do_rescale", "do_resize", "do_center_crop", "do_convert_rgb"}
_RENAMES = [
    (r"^(vit|dinov2|vision_model)\.", ""),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^embeddings\.patch_embedding(s\.projection)?", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layers?", "blocks"),
    (r"^(post_)?layernorm", "norm"),
    (r"layernorm_before|layer_norm1", "norm1"),
    (r"layernorm_after|layer_norm2", "norm2"),
    (r"attention\.output\.dense|self_attn\.out_proj", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"self_attn\.q_proj", "attn.query"),
    (r"self_attn\.k_proj", "attn.key"),
    (r"self_attn\.v_proj", "attn.value"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.(attention\.)?", "attn_pool."),
]


def architecture_of(config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
    kind = config["model_type"]
    if kind == "siglip":
        config = _SIGLIP_BASE | config["vision_config"]
    arguments = {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config["mlp_ratio"] if kind == "dinov2" else config["intermediate_size"] / config["hidden_size"],
    }
    if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise UserError(f"its hidden_act is {activation!a}, and only these are known: {', '.join(_ACTIVATIONS)}")
    if _ACTIVATIONS[activation]:
        arguments["act_layer"] = _ACTIVATIONS[activation]
    mean, std = _statistics(preprocessor)
    return Architecture(
        name=_TIMM_NETWORKS[kind], arguments=arguments, norm_eps=config["layer_norm_eps"], mean=mean, std=std
    )


def _statistics(preprocessor: dict[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation that give the preprocessor's values from pixels between 0 and 1."""
    steps = {key for key, value in preprocessor.items() if key.startswith("do_") and value}
    if unknown := sorted(steps - _KNOWN_STEPS) + ["rescale_offset"] * bool(preprocessor.get("rescale_offset")):
        raise UserError(f"its preprocessor_config.json asks for {unknown[0]!a}, which fedshift does not do")
    mean, std = 0.0, 1.0
    if preprocessor.get("do_normalize", True):
        if not preprocessor.keys() >= {"image_mean", "image_std"}:
            raise UserError("its preprocessor_config.json must state image_mean and image_std")
        mean, std = preprocessor["image_mean"], preprocessor["image_std"]
    factor = preprocessor.get("rescale_factor", 1 / 255) if preprocessor.get("do_rescale", True) else 1
    scale = round(255 * factor, 6)
    return tuple(np.broadcast_to(mean, 3) / scale), tuple(np.broadcast_to(std, 3) / scale)


def with_timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in weights.items():
        if key.startswith(("text_model.", "logit_")):
            continue
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if ".attn.query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    for kind in ("weight", "bias"):
        if (joined := renamed.pop(f"attn_pool.in_proj_{kind}", None)) is not None:
            width = len(joined) // 3
            renamed[f"attn_pool.q.{kind}"] = joined[:width]
            renamed[f"attn_pool.kv.{kind}"] = joined[width:]
    renamed["pos_embed"] = renamed["pos_embed"].reshape(1, -1, renamed["pos_embed"].shape[-1])
    return renamed
