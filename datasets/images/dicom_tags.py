"""One tag's value in the header of each DICOM file."""

import re
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from fedshift.common.names import number_key, spelling_key
from fedshift.datasets.reading.file_types import PICTURES, is_dicom

PATIENT = "PatientID"


def tag_named(name: str) -> int | None:
    """By its keyword in any case, or by its number, as in (0010,0020). Without pydicom, no tag is known."""
    if find_spec("pydicom") is None:
        return None
    from pydicom.datadict import keyword_dict

    if number := re.fullmatch(r"\(?([0-9a-f]{4}),? ?([0-9a-f]{4})\)?", name, re.IGNORECASE):
        return int(number[1] + number[2], 16)
    return next((tag for keyword, tag in keyword_dict.items() if keyword.lower() == spelling_key(name)), None)


def tag_values(paths: list[str], name: str) -> list[str | None]:
    """None for a file that lacks it, is no DICOM file, or cannot be read. Decoding will name the last kind."""
    may_be_dicom = [not path.lower().endswith(PICTURES) for path in paths]
    if not any(may_be_dicom) or (tag := tag_named(name)) is None:
        return [None] * len(paths)
    warnings.filterwarnings("ignore", module="pydicom")  # of tags that break the standard, as many do
    return [_value(path, tag) if is_candidate else None for path, is_candidate in zip(paths, may_be_dicom, strict=True)]


def _value(path: str, tag: int) -> str | None:
    from pydicom.filereader import read_partial

    with suppress(Exception), Path(path).open("rb") as file:  # A damaged file raises errors of many kinds.
        if is_dicom(file):
            file.seek(0)
            value = read_partial(file, lambda found, *_: found > tag, force=True)[tag].value
            return None if value is None else number_key(str(value)) or None
    return None
