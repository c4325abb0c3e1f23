"""Refusing settings that cannot train together, or that lack the user's consent."""

from fedshift.common.config.config import Config
from fedshift.common.config.settings import RANDOM_BACKBONE, Settings, is_pretrained
from fedshift.common.errors import UserError
from fedshift.common.method import Method, Server
from fedshift.common.privacy.rules import check_privacy
from fedshift.common.protocol.records import RESERVED

_SMALLEST_COPY = 8  # pixels, as for image-size


def check_config(config: Config) -> None:
    """Before any training, resumed too. What only new runs must keep to belongs in limits.py."""
    config.scenario.check(config.settings)
    _check_together(config.settings, config.method)
    check_privacy(config.settings, config.method)


def _check_together(settings: Settings, method: type[Method]) -> None:
    if settings.deployed:
        if settings.data:
            raise UserError("In a deployment each site names its own images. Leave out --data.")
    elif settings.dataset == "demo" and settings.data:
        raise UserError("The demo brings its own images. Leave out either --dataset demo or --data.")
    elif settings.dataset != "demo" and not settings.data:
        raise UserError(f"The dataset '{settings.dataset}' needs --data, a folder or an archive of its images.")
    if len({name.casefold() for name in settings.domains}) < len(settings.domains):
        raise UserError(f"A domain is named twice in {', '.join(settings.domains)}.")
    if len(set(settings.classes)) < len(settings.classes):
        raise UserError(f"A class is named twice in {', '.join(settings.classes)}.")
    if settings.copy_size:
        _check_the_copy(settings)
    is_frozen = settings.trainable_blocks == 0 or settings.copy_size > 0
    if settings.readout != "last" and not (is_frozen and is_pretrained(settings.backbone)):
        raise UserError(
            f"readout={settings.readout} needs a pretrained backbone with trainable-blocks=0. Set readout=last."
        )
    if settings.lora_rank and method.server.closed_form:
        raise UserError(f"{method.name} takes no gradient step, so lora-rank would train nothing.")
    if settings.added_blocks and settings.readout == "last" and settings.backbone != RANDOM_BACKBONE:
        raise UserError("added-blocks needs readout=mixed or wide. To train the backbone, set trainable-blocks.")
    if taken := RESERVED & method.sends.keys():
        raise UserError(f"{method.name} declares a record '{min(taken)}', a name that fedshift uses itself. Rename it.")
    for stage in method.server.declared_stages:
        if method.server.stages is Server.stages and not hasattr(method.client, stage.name):
            raise UserError(f"{method.name} has a stage '{stage.name}', but its `client` has no method of that name.")
    for sent in method.sends.values():
        if sent.per_image and not settings.allow_per_image:
            raise UserError(
                f"{method.name} sends values that describe single images out of a site: {sent.description}. "
                "To consent, use --set allow-per-image=true; a real site must also say so in its own configuration."
            )


def _check_the_copy(settings: Settings) -> None:
    if not _SMALLEST_COPY <= settings.copy_size <= settings.image_size:
        raise UserError(f"copy-size must be 0, or from {_SMALLEST_COPY} to image-size={settings.image_size}.")
    if settings.backbone == RANDOM_BACKBONE:
        raise UserError(f"{RANDOM_BACKBONE} has no weights that a copy could train. Choose another backbone.")
    if settings.trainable_blocks == 0 or settings.added_blocks:
        raise UserError("With a copy-size, the copy's own blocks train. Set trainable-blocks, and no added-blocks.")
