"""What a file is, going by its name."""

import re
from pathlib import Path
from typing import BinaryIO

from fedshift.common.storage.files import first_bytes

PICTURES = (
    *(".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *(".jfif", ".jpe", ".jif", ".pjpeg", ".pjp", ".pbm", ".pnm"),
)
DICOM = (".dcm", ".dicom")
EXTENSIONS = (*PICTURES, *DICOM)
TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_FIRST_DICOM_TAG = re.compile(rb"[\x02\x08]\x00[\x00-\x20]\x00(?:[A-Z]{2}|[\x00-\xff]\x00\x00\x00)")
_LITTER = (".", "__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir")
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mnc", ".hdr")
_DOCUMENTS = (
    *TABLES,
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini"),
    *(".db", ".log", ".py", ".ipynb", ".sh", ".m", ".url", ".lnk", ".md5", ".sha256"),
    *("readme", "license", "licence", "dicomdir"),
)

# Why a file is passed over. Those in LOSSES may be images that their owner wants used.
HIDDEN = "hidden or system files"
IGNORED = "named by `ignore`"
NO_IMAGE = "not images"
OTHER_FORMAT, VOLUME = "in a format that is not read", "volumes, which are not read"
UNLISTED, NO_PLACE = "images that no list names", "images outside the domains' folders"
OTHER_DOMAIN, OTHER_CLASS = "of domains that were not chosen", "of classes that were not chosen"
OTHER_SPLIT = "in another split"
UNREADABLE, NO_LABEL = "unreadable", "validation images without a label"
PACKED = "archives or Parquet files that were not asked for"
LOSSES = (OTHER_FORMAT, VOLUME, UNLISTED, NO_PLACE, UNREADABLE, NO_LABEL)


def is_litter(name: str) -> bool:
    """What operating systems and editors leave."""
    return name.startswith(_LITTER)


def is_volume(path: str) -> bool:
    return path.lower().endswith(_VOLUMES)


def why_no_image(path: str) -> str:
    """For a file that is not read as an image."""
    if is_volume(path):
        return VOLUME
    if path.lower().endswith((*ARCHIVES, ".parquet")):
        return PACKED
    return NO_IMAGE if path.lower().endswith(_DOCUMENTS) else OTHER_FORMAT


def is_parquet(file: Path) -> bool:
    return first_bytes(file, 4) == b"PAR1"


def is_dicom(file: BinaryIO) -> bool:
    """By its content, since scanners name these files as they like.

    Old ones leave out the preamble, and begin with the first tag. That is one of the lowest of group 2 or 8.
    """
    start = file.read(132)
    return start[128:] == b"DICM" or _FIRST_DICOM_TAG.match(start) is not None
