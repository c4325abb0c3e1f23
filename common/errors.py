"""The kinds of failure that are reported without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from fedshift.common.text import some


class UserError(Exception):
    """Bad settings or data: something that the user can mend. The command exits with status 2."""


class RefusalError(UserError):
    """Why a client does not do as it is asked. Its text tells nothing of the images, so a real site may send it."""


class RunError(Exception):
    """A run could not go on, for the stated reason. The command exits with status 1."""


class DiskFullError(OSError):
    """It says what could not be written. The command exits with status 1."""

    def __str__(self) -> str:
        return str(self.strerror)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or all of them if none is near."""
    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {some(choices, 100)}."
