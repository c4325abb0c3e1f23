"""Reading a ViT, DINOv2 or SigLIP that the transformers library saved, as the timm network of the same form."""

import re
from typing import Any

import torch
from torch import Tensor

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
}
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
    if kind == "siglip":
        arguments["act_layer"] = "gelu_tanh"
    statistics: dict[str, Any] = {} if kind == "dinov2" else {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    statistics |= {key: preprocessor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in preprocessor}
    return Architecture(name=_TIMM_NETWORKS[kind], arguments=arguments, norm_eps=config["layer_norm_eps"], **statistics)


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
