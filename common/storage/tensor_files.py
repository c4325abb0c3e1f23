"""Safetensors files that hold named groups of tensors and a versioned JSON header, with a checksum of both."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from fedshift.common.errors import UserError
from fedshift.common.protocol.records import Tensors
from fedshift.common.storage.files import write_atomically
from fedshift.common.storage.formats import TENSORS


def save_tensors(path: Path, tensors: Tensors, **header: Any) -> None:
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    # One metadata key, since safetensors writes several in a random order and equal models should be equal files.
    header = TENSORS.stamped(header)
    write_atomically(path, save(plain, {"fedshift": json.dumps(header | {"checksum": _checksum(plain, header)})}))


def load_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            written = json.loads((file.metadata() or {})["fedshift"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = TENSORS.migrated(written, path)
        stated = header.pop("checksum")
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} is missing, damaged or not from fedshift: {error}") from error
    written.pop("checksum", None)
    if stated is not None and stated != _checksum(tensors, written):
        raise UserError(f"{path} is damaged: its content does not match its checksum. Restore it from a backup.")
    return tensors, header


def _checksum(tensors: Tensors, header: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def save_groups(path: Path, groups: Mapping[str, Tensors], **header: Any) -> None:
    """Tensors are stored as `<group number>/<name>`. The header keeps the order, which sums may depend on."""
    flat = {f"{number}/{name}": t for number, group in enumerate(groups.values()) for name, t in group.items()}
    save_tensors(path, flat, groups={name: list(group) for name, group in groups.items()}, **header)


def load_groups(path: Path) -> tuple[dict[str, Tensors], dict[str, Any]]:
    flat, header = load_tensors(path)
    listed = enumerate(header.pop("groups").items())
    return {group: {name: flat[f"{number}/{name}"] for name in names} for number, (group, names) in listed}, header
