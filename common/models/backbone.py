"""Building a backbone by name, and dividing it into a frozen and a trainable part."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fedshift.common.config.settings import RANDOM_BACKBONE, SCRATCH_BACKBONE, Settings
from fedshift.common.errors import UserError
from fedshift.common.models import pretrained
from fedshift.common.models.pretrained import Architecture
from fedshift.common.models.random_conv import RandomConv
from fedshift.common.models.resnet10 import resnet10
from fedshift.common.models.trunk import TransformerTrunk, Trunk
from fedshift.common.training.pixels import normalise

# Parts of a checkpoint that served its pretraining task.
_UNUSED = ("head.", "head_dist.", "fc.", "classifier.", "pooler.", "mask_token")


@dataclass
class Backbone:
    architecture: Architecture
    frozen: nn.Module | None
    trunk: Trunk
    generator_state: Tensor = field(init=False)  # after building it; the rest of the network draws on from there

    @torch.no_grad()
    def prepare(self, pixels: Tensor) -> Tensor:
        """The trunk's input for 8-bit (batch, height, width, 3) pixels."""
        x = normalise(pixels, self.architecture.mean, self.architecture.std)
        return x if self.frozen is None else self.frozen(x)

    @cached_property
    def fingerprint(self) -> str:
        """Names the function that `prepare` computes."""
        digest = hashlib.sha256(self.architecture.model_dump_json().encode())
        for name, tensor in ({} if self.frozen is None else self.frozen.state_dict()).items():
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:32]


def build_backbone(settings: Settings, saved: Architecture | None = None) -> Backbone:
    """Build the backbone of a run. Given a `saved` architecture, the caller supplies the weights."""
    if settings.backbone == RANDOM_BACKBONE:
        features = RandomConv(settings)
        arguments = {"mirror": settings.mirror}  # The fingerprint must tell the two apart.
        architecture = Architecture(name=RANDOM_BACKBONE, arguments=arguments, mean=(0.5,) * 3, std=(0.5,) * 3)
        return Backbone(architecture, features, Trunk(nn.Identity(), [], nn.Identity(), features.width, 1))
    if settings.backbone == SCRATCH_BACKBONE:
        architecture, trunk = (
            Architecture(name=SCRATCH_BACKBONE),
            resnet10(settings.backbone_width, settings.image_size),
        )
    else:
        architecture, weights = (saved, None) if saved else pretrained.read(settings.backbone)
        trunk = _timm_trunk(architecture, weights, settings)
    if settings.trainable_blocks == "all":
        return Backbone(architecture, None, trunk)
    depth = len(trunk.blocks)
    if settings.trainable_blocks > depth:
        raise UserError(f"trainable-blocks={settings.trainable_blocks}, but {settings.backbone} has {depth} blocks.")
    return Backbone(architecture, trunk.split_off(depth - settings.trainable_blocks), trunk)


class _Embedding(nn.Module):
    """All that a timm transformer does before its first block."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        network.blocks, network.norm = nn.Sequential(), nn.Identity()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network.forward_features(x)


def _timm_trunk(architecture: Architecture, weights: dict[str, Tensor] | None, settings: Settings) -> Trunk:
    import timm  # slow to import, and runs from scratch do without it
    from timm.models import ResNet, VisionTransformer

    name, size = settings.backbone, settings.image_size
    arguments = {**architecture.arguments, "num_classes": 0}
    if architecture.name.startswith(("vit", "deit")):
        arguments["img_size"] = size
    if architecture.norm_eps:
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=architecture.norm_eps)
    # The name comes from a downloaded file; anything but a registered one could send timm to fetch more.
    known = timm.is_model(architecture.name) and ":" not in architecture.name
    network = timm.create_model(architecture.name, pretrained=False, **arguments) if known else None

    if isinstance(network, ResNet):
        _load(network, weights, name)
        stem = nn.Sequential(network.conv1, network.bn1, network.act1, network.maxpool)
        blocks = [*network.layer1, *network.layer2, *network.layer3, *network.layer4]
        return Trunk(stem, blocks, nn.Identity(), network.num_features, math.ceil(size / 32) ** 2)
    if not isinstance(network, VisionTransformer) or network.global_pool != "token":
        raise UserError(f"The backbone '{name}' is neither a ResNet nor a vision transformer with a class token.")

    patch = network.patch_embed.patch_size[0]
    if size % patch:
        raise UserError(
            f"image-size={size} is not a multiple of {patch}, "
            f"the patch size of '{name}'. Use --set image-size={size - size % patch or patch}."
        )
    prefix = network.num_prefix_tokens
    if weights is not None and "pos_embed" in weights:
        # Without antialiasing, this is the interpolation that DINOv2 and transformers use.
        weights["pos_embed"] = timm.layers.resample_abs_pos_embed(
            weights["pos_embed"],
            new_size=[size // patch] * 2,
            num_prefix_tokens=0 if network.no_embed_class else prefix,
            antialias=False,
        )
    _load(network, weights, name)
    blocks, norm = list(network.blocks), network.norm
    trunk = TransformerTrunk(_Embedding(network), blocks, norm, network.embed_dim, (size // patch) ** 2 + prefix)
    trunk.prefix = prefix
    return trunk


def _load(network: nn.Module, weights: dict[str, Tensor] | None, name: str) -> None:
    if weights is None:
        return
    try:
        network.load_state_dict({key: value for key, value in weights.items() if not key.startswith(_UNUSED)})
    except RuntimeError as error:
        raise UserError(f"The weights of '{name}' do not fit its config.json: {str(error)[:400]}") from error
