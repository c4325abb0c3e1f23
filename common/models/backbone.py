"""Building a backbone by name, and dividing it into a frozen and a trainable part."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedshift.common.config.settings import RANDOM_BACKBONE, SCRATCH_BACKBONE, Settings
from fedshift.common.errors import UserError
from fedshift.common.models import pretrained
from fedshift.common.models.added_blocks import AddedTrunk
from fedshift.common.models.architecture import Architecture
from fedshift.common.models.dividing import divide
from fedshift.common.models.lora import add_adapters
from fedshift.common.models.paired import Layout, PairedInput, PairedTrunk
from fedshift.common.models.random_conv import RandomConv
from fedshift.common.models.readout import MixedReadout
from fedshift.common.models.resnet10 import resnet10
from fedshift.common.models.trunk import TransformerTrunk, Trunk
from fedshift.common.plugins.references import file_of, load_file
from fedshift.common.text import counted
from fedshift.common.training.pixels import normalise

# Parts of a checkpoint that served its pretraining task.
_UNUSED = ("head.", "head_dist.", "fc.", "classifier.", "pooler.", "mask_token")
_FILTERS_PER_CHANNEL, _MOST_FILTERS = 16, 256
_LUMINANCE = (0.299, 0.587, 0.114)
_TABLES = ("relative_position_index", "relative_coords_table", "attn_mask", "attention_bias_idxs")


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
    """Build the backbone of a run. Given a `saved` architecture, the caller supplies a finished model's weights."""
    if settings.copy_size:
        return _with_a_copy(settings, saved)
    backbone = _plain_backbone(settings, saved)
    if settings.lora_rank and saved is None:
        add_adapters(backbone.trunk, settings.lora_rank)
    return backbone


def _with_a_copy(settings: Settings, saved: Architecture | None) -> Backbone:
    """An untrained ResNet10's features are poor, so random filters take its place on the frozen side."""
    for_features: dict[str, Any] = {"trainable_blocks": 0}
    if settings.backbone == SCRATCH_BACKBONE:
        filters = min(_FILTERS_PER_CHANNEL * settings.backbone_width, _MOST_FILTERS)
        for_features |= {"backbone": RANDOM_BACKBONE, "backbone_width": filters}
    frozen = _plain_backbone(settings.model_copy(update=for_features), saved)
    for_the_copy = {"copy_size": 0, "image_size": settings.copy_size, "readout": "last"}
    copy = build_backbone(settings.model_copy(update=for_the_copy), saved)

    assert frozen.frozen is not None
    paired = PairedInput(nn.Sequential(frozen.frozen, frozen.trunk), copy.frozen, settings.copy_size)
    blank = copy.prepare(torch.zeros(1, settings.copy_size, settings.copy_size, 3, dtype=torch.uint8))
    layout = Layout(frozen.trunk.width, tuple(blank.shape[1:]), has_pixels=copy.frozen is None)
    return Backbone(frozen.architecture, paired, PairedTrunk(copy.trunk, layout))


def _plain_backbone(settings: Settings, saved: Architecture | None) -> Backbone:
    if settings.backbone == RANDOM_BACKBONE:
        features = RandomConv(settings)
        arguments = {"mirror": settings.mirror}  # The fingerprint must tell the two apart.
        architecture = Architecture(name=RANDOM_BACKBONE, arguments=arguments, mean=(0.5,) * 3, std=(0.5,) * 3)
        return Backbone(architecture, features, AddedTrunk(features.width, settings.added_blocks))
    if settings.backbone == SCRATCH_BACKBONE:
        architecture = Architecture(name=SCRATCH_BACKBONE)
        trunk = resnet10(settings.backbone_width, settings.image_size)
    elif file_of(settings.backbone):
        architecture, network = _own_network(settings.backbone)
        architecture = saved or architecture
        trunk = divide(network, settings.image_size)
    else:
        architecture, weights = (saved, None) if saved else pretrained.read(settings.backbone)
        trunk = divide(_timm_network(architecture, weights, settings), settings.image_size)
    if settings.readout != "last":
        return _with_mixed_readout(architecture, trunk, settings)
    if settings.trainable_blocks == "all":
        return Backbone(architecture, None, trunk)
    depth = len(trunk.blocks)
    if settings.trainable_blocks > depth:
        raise UserError(
            f"trainable-blocks={settings.trainable_blocks}, but {settings.backbone} has {counted(depth, 'block')}. "
            f"Use --set trainable-blocks={depth} or trainable-blocks=all."
        )
    return Backbone(architecture, trunk.split_off(depth - settings.trainable_blocks), trunk)


def _with_mixed_readout(architecture: Architecture, trunk: Trunk, settings: Settings) -> Backbone:
    if not (isinstance(trunk, TransformerTrunk) and trunk.has_class_token):
        raise UserError(
            f"readout={settings.readout} needs a vision transformer with a class token, "
            f"which {settings.backbone} is not."
        )
    readout = MixedReadout(trunk, architecture, is_wide=settings.readout == "wide")
    return Backbone(architecture, readout, AddedTrunk(readout.width, settings.added_blocks))


def _timm_network(architecture: Architecture, weights: dict[str, Tensor] | None, settings: Settings) -> nn.Module:
    import timm  # slow to import, and runs from scratch do without it

    name, size = settings.backbone, settings.image_size
    # The name comes from a downloaded file; anything but a registered one could send timm to fetch more.
    if not timm.is_model(architecture.name) or ":" in architecture.name:
        raise UserError(f"The backbone '{name}' is a {architecture.name!a}, which timm {timm.__version__} lacks.")
    arguments = {**architecture.arguments, "num_classes": 0}
    if is_resizable := pretrained.is_resizable(architecture.name):
        arguments["img_size"] = size
    elif (fixed := arguments.get("img_size", size)) != size:
        raise UserError(f"'{name}' takes only images of {fixed} px, not {size}. Use --set image-size={fixed}.")
    if architecture.norm_eps:
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=architecture.norm_eps)
    network = timm.create_model(architecture.name, pretrained=False, **arguments)
    if is_resizable and size % (patch := network.patch_embed.patch_size[0]):
        raise UserError(
            f"image-size={size} is not a multiple of {patch}, "
            f"the patch size of '{name}'. Use --set image-size={size - size % patch or patch}."
        )
    if weights is None:
        return network
    if is_resizable and "pos_embed" in weights:
        # Without antialiasing, this is the interpolation that DINOv2 and transformers use.
        weights["pos_embed"] = timm.layers.resample_abs_pos_embed(
            weights["pos_embed"],
            new_size=list(network.patch_embed.grid_size),
            num_prefix_tokens=0 if network.no_embed_class else network.num_prefix_tokens,
            antialias=False,
        )
    _load(network, _for_colours(network, weights, architecture, name), name)
    return network


def _for_colours(network: Any, weights: dict[str, Tensor], architecture: Architecture, name: str) -> dict[str, Tensor]:
    """A first layer for grey images becomes one that takes the luminance of colours. On grey images it is the same."""
    layers = [key for key, layer in network.named_modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3]
    grey = {key: weights[key] for key in (f"{layer}.weight" for layer in layers) if key in weights}
    grey = {key: kernel for key, kernel in grey.items() if kernel.shape[1] == 1}
    if not grey:
        return weights
    if len(set(architecture.mean)) > 1 or len(set(architecture.std)) > 1:
        raise UserError(f"'{name}' takes grey images, so its pretrained_cfg must state one mean and one std.")
    return weights | {key: kernel * torch.tensor(_LUMINANCE)[:, None, None] for key, kernel in grey.items()}


def _load(network: Any, weights: dict[str, Tensor], name: str) -> None:
    """A checkpoint also holds its classifier, and may hold tables that the network now computes itself."""
    classifiers = network.pretrained_cfg.get("classifier") or ()
    unused = (*_UNUSED, *([classifiers] if isinstance(classifiers, str) else classifiers))
    spare = {key for key in weights if key.startswith(unused) or key.endswith(_TABLES)} - network.state_dict().keys()
    try:
        network.load_state_dict({key: tensor for key, tensor in weights.items() if key not in spare})
    except RuntimeError as error:
        raise UserError(f"The weights of '{name}' do not fit its config.json: {str(error)[:400]}") from error


def _own_network(reference: str) -> tuple[Architecture, nn.Module]:
    """The factory's network may state its `mean` and `std`. One from timm has them in `pretrained_cfg`."""
    file, _, factory = reference.rpartition(":")
    try:
        network = getattr(load_file(Path(file)), factory)()
    except Exception as error:  # It is the user's code, so anything may be wrong with it.
        raise UserError(f"Cannot make the backbone {reference}: {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise UserError(f"{reference} must return a torch.nn.Module, not {type(network).__name__}.")
    statistics = {}
    for key in ("mean", "std"):
        if (stated := getattr(network, key, getattr(network, "pretrained_cfg", {}).get(key))) is not None:
            values = torch.as_tensor(stated, dtype=torch.float64).flatten()
            if len(values) not in (1, 3):
                raise UserError(f"The `{key}` of {reference} must have one value, or one for each of 3 colours.")
            statistics[key] = values.expand(3).tolist()
    return Architecture.model_validate({"name": "own", **statistics}), network
