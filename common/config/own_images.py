"""When a user's own images get the pretrained backbone, and its mixed readout. See docs/guides/backbones.md."""

from fedshift.common.config.catalogue import OWN_DATA, entry
from fedshift.common.config.config import Config
from fedshift.common.config.request import Request
from fedshift.common.config.settings import is_pretrained
from fedshift.common.method import Method
from fedshift.common.models.pretrained import is_dinov2
from fedshift.common.training.pixels import SMALL

_ABOUT_THE_NETWORK = ("backbone", "backbone-width", "mirror")
_PATCH = 14  # of the default backbone


def leaves_the_backbone_open(request: Request, config: Config) -> bool:
    """Whether neither the user nor the method has said anything that needs another network."""
    settings = config.settings
    if not _takes_the_best_known(settings.dataset, settings.preset) or is_pretrained(settings.backbone):
        return False
    if any(request.chosen_in(key) >= 0 for key in _ABOUT_THE_NETWORK):
        return False
    if request.chosen_in("image-size") >= 0 and (settings.image_size <= SMALL or settings.image_size % _PATCH):
        return False
    presets = config.method.presets
    if "backbone" in presets.get(f"cpu/{OWN_DATA}", {}):
        return False
    return "pretrained" in presets or presets.get("cpu", {}).keys().isdisjoint([*_ABOUT_THE_NETWORK, "image-size"])


def suits_the_mixed_readout(so_far: Request, method: type[Method]) -> bool:
    if so_far.get("readout") is not None:
        return so_far.get("readout") == "mixed"
    is_frozen = str(so_far.get("trainable-blocks")) == "0" or str(so_far.get("copy-size") or 0) != "0"
    is_wanted = "mixed" in method.presets and _takes_the_best_known(so_far.get("dataset"), so_far.get("preset"))
    is_private = so_far.get("epsilon") is not None  # The noise grows with the number of features.
    return is_wanted and is_frozen and not is_private and is_dinov2(so_far.get("backbone"))


def suits_the_wide_readout(request: Request, so_far: Request) -> bool:
    """Whether the user has left the features open, or has asked for these."""
    if request.get("readout") is not None:
        return request.get("readout") == "wide"
    is_frozen = all(str(request.get(key) or 0) == "0" for key in ("trainable-blocks", "lora-rank"))
    is_frozen &= so_far.get("augment") == "none"
    is_wanted = _takes_the_best_known(so_far.get("dataset"), so_far.get("preset"))
    return is_wanted and is_frozen and so_far.get("epsilon") is None and is_dinov2(so_far.get("backbone"))


def _takes_the_best_known(dataset: str, preset: str) -> bool:
    return preset == "cpu" and not entry(dataset).is_of_a_paper
