"""The frames of a cine loop or a stack, each under a path of its own: that of its file, and `#frame=N`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedshift.datasets.images.dicom_tags import tag_values

_MARK = "#frame="
_FRAME = re.compile(rf"(.*){_MARK}(\d+)", re.DOTALL)


def frames_of(files: Sequence[str], wanted: int) -> list[list[str]]:
    """For each file: the middle frames of `wanted` equal parts, or the file itself if it is one image."""
    lengths = tag_values(list(files), "NumberOfFrames") if wanted else [None] * len(files)
    return [
        _evenly_spaced(file, int(length), wanted) if length and length.isdecimal() and int(length) > 1 else [file]
        for file, length in zip(files, lengths, strict=True)
    ]


def _evenly_spaced(file: str, length: int, wanted: int) -> list[str]:
    parts = min(length, wanted)
    return [f"{file}{_MARK}{(2 * part + 1) * length // (2 * parts) + 1}" for part in range(parts)]


def file_and_frame(path: str) -> tuple[str, int | None]:
    """The frame counts from 1, as in DICOM. It is None for a whole file."""
    found = _FRAME.fullmatch(path) if _MARK in path else None
    return (found[1], int(found[2])) if found else (path, None)


def first_rows(paths: Sequence[str]) -> np.ndarray:
    """For each path, the place of the first frame of its file. A whole file stands for itself."""
    first: dict[str, int] = {}
    parts = map(file_and_frame, paths)
    return np.array(
        [first.setdefault(file, row) if frame else row for row, (file, frame) in enumerate(parts)], np.int64
    )


def in_frames(files: Sequence[Path], wanted: int) -> list[Path]:
    return [Path(path) for paths in frames_of(list(map(str, files)), wanted) for path in paths]
