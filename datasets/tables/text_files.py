"""The text of a table or a list that a user has saved."""

import logging
from pathlib import Path

from bs4.dammit import UnicodeDammit

from fedshift.common.errors import UserError
from fedshift.datasets.reading.file_index import FileIndex

_ADVICE = "Name its encoding, as in --set encoding=cp1251, or save it in UTF-8."

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # The error below says what it would.


def read_text(file_index: FileIndex, file: Path) -> str:
    """In the encoding that the user names. Otherwise it is Unicode, or else taken for Windows-1252."""
    asked = file_index.reading.encoding
    if not (content := file.read_bytes()):
        raise UserError(f"{file} is empty.")
    decoded = UnicodeDammit(content, [asked] if asked else [], user_encodings=["utf-8", "cp1252"])
    encoding = str(decoded.original_encoding)
    if not encoding.startswith(asked or ("utf", "cp1252")) or decoded.contains_replacement_characters:
        raise UserError(f"{file} is not text in {asked or 'Unicode or Windows-1252'}. {_ADVICE}")
    if not asked and encoding == "cp1252":
        file_index.notes.append(
            f"{file} is not Unicode, so Windows-1252 is assumed. Its names may look wrong. {_ADVICE}"
        )
    return decoded.unicode_markup or ""
