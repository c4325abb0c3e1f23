"""Users' names and counts as they are shown. Nothing here imports torch."""

import io
import sys
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import islice


def escape_what_cannot_be_shown() -> None:
    """A character that the terminal lacks is then escaped on stdout, as Python already does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def is_plain(char: str) -> bool:
    return unicodedata.category(char) not in ("Cc", "Cs")


def shown(name: object) -> str:
    """A name with its control characters, and bytes that are not UTF-8, written as escapes."""
    return "".join(char if is_plain(char) else ascii(char)[1:-1] for char in str(name))


def shown_lines(text: object) -> str:
    return "\n".join(map(shown, str(text).split("\n")))


def some(names: Collection[object], most: int = 6) -> str:
    """The first few names, with an ellipsis for the rest."""
    first = ", ".join(map(shown, islice(names, most)))
    return f"{first}, …" if len(names) > most else first


def counted(number: int, noun: str) -> str:
    """As in '1 class' and '1,200 classes'."""
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("y"):
        return f"{number:,} {noun[:-1]}ies"
    return f"{number:,} {noun}es" if noun.endswith("s") else f"{number:,} {noun}s"


def listed(heading: str, lines: Iterable[str], most: int = 10) -> str:
    """A heading with indented lines below it. A long list is cut short."""
    lines = list(lines)
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "\n  ".join([heading, *map(shown, lines[:most]), *rest])


def aligned(table: Sequence[Sequence[str]], figures_right: bool = False) -> list[str]:
    """A table's lines. No cell is cut or wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for place in range(len(table[0])):
        grid.add_column(justify="right" if place and figures_right else "left", no_wrap=True)
    for line in table:
        grid.add_row(*map(Text, line))
    rendered = Console(width=10**6).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in rendered]
