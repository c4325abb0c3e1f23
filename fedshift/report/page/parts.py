"""What the template is given."""

import base64
import io
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from matplotlib.figure import Figure

Cells = list[list[str]]  # The first line is the header.


class Picture(NamedTuple):
    description: str
    width: int
    content: bytes  # an SVG file in base64

    @classmethod
    def of(cls, description: str, figure: Figure) -> Self:
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return cls(description, round(96 * figure.get_figwidth()), base64.b64encode(file.getvalue()))


class Matrix(NamedTuple):
    title: str
    classes: list[str]
    counts: list[list[int]]
    sizes: list[int]  # of the true classes


@dataclass
class Panel:
    title: str
    caption: str = ""
    tables: list[Cells] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    matrices: list[Matrix] = field(default_factory=list)
    facts: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.tables or self.pictures or self.matrices or self.facts)


@dataclass
class Section:
    title: str
    finding: str
    panels: list[Panel]  # Empty ones are not shown.
    remarks: list[str] = field(default_factory=list)
