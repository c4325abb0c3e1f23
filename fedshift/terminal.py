"""Printing to a terminal. Nothing here imports torch."""

from rich.console import Console


def plain_console(stderr: bool = False) -> Console:
    """Names of domains and folders are the user's text, so nothing is read as markup."""
    return Console(markup=False, highlight=False, emoji=False, stderr=stderr)
