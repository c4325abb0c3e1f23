"""Printing to a terminal. Nothing here imports torch."""

import io
import sys

from rich.console import Console


def plain_console(stderr: bool = False) -> Console:
    """Names of domains and folders are the user's text, so nothing is read as markup.

    A character that the terminal cannot show is escaped, as Python already does on stderr.
    """
    if not stderr and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)
