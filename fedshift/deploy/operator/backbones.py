"""Putting a pretrained backbone into every bundle, for machines that cannot reach the model hub."""

import shutil
from pathlib import Path

from fedshift.common.config.request import normalise
from fedshift.common.config.settings import is_pretrained
from fedshift.common.errors import UserError
from fedshift.common.models import pretrained
from fedshift.common.plugins.references import file_of
from fedshift.deploy.operator.bundles import BACKBONES
from fedshift.deploy.server.registry import members


def pack_backbone(folder: Path, backbone: str) -> list[Path]:
    """Return the copies, the server's first."""
    sites = [folder / "sites" / name for name in members(folder / "server")]
    if file_of(backbone):
        raise UserError(
            "A backbone's Python file travels with each run. Its weights must be where its code reads them."
        )
    if not is_pretrained(backbone):
        raise UserError(f"{backbone} has no pretrained weights, so every machine makes it itself.")
    backbone = normalise({"backbone": backbone}, Path.cwd())["backbone"]
    source = pretrained.locate(backbone)
    name = pretrained.folder_name(backbone)
    copies = [bundle / BACKBONES / name for bundle in (folder / "server", *sites) if bundle.is_dir()]
    for copy in copies:
        copy.mkdir(parents=True, exist_ok=True)
        for file in pretrained.FILES:
            if (source / file).exists() and source != copy:
                shutil.copyfile(source / file, copy / file)
    return copies
