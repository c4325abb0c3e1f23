"""What a model got wrong, as a table and as a sheet of pictures."""

import csv
import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

from fedshift.common.config.reading import Reading
from fedshift.common.results.predictions import inert
from fedshift.common.storage.files import first_bytes
from fedshift.common.text import shown
from fedshift.datasets.images.decode import decode
from fedshift.model.evaluate import Outcome

_COLUMNS = "domain", "label", "prediction", "correct"
_MOST_PICTURES = 24
_ACROSS = 6
_SIDE = 256
_TITLE = "fedshift: the worst mistakes"


def as_csv(outcomes: Sequence[Outcome], per_group: bool) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    names = ["group"] if per_group else ["path", "group"]
    writer.writerow([*names, *_COLUMNS, *(f"p_{name}" for name in outcomes[0].probabilities)])
    for each in outcomes:
        first = [inert(each.name)] if per_group else [inert(each.name, "./"), inert(each.group)]
        is_right = "yes" if each.label == each.prediction else "no"
        texts = map(inert, (each.domain, each.label, each.prediction))
        writer.writerow([*first, *texts, is_right, *(f"{p:.6f}" for p in each.probabilities.values())])
    return buffer.getvalue().encode(errors="surrogateescape")


def holds_outcomes(path: Path) -> bool:
    return first_bytes(path, 100).removeprefix(b"path,").startswith(",".join(["group", *_COLUMNS, "p_"]).encode())


def worst(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The mistakes, beginning with that whose true class got the lowest probability."""
    wrong = [each for each in outcomes if each.label != each.prediction]
    return sorted(wrong, key=lambda each: each.probabilities[each.label])[:_MOST_PICTURES]


def as_sheet(mistakes: Sequence[Outcome], reading: Reading) -> bytes:
    """A PNG file."""
    from matplotlib.figure import Figure

    across = min(_ACROSS, len(mistakes))
    down = math.ceil(len(mistakes) / across)
    figure = Figure((2.2 * across, 2.7 * down), layout="constrained")
    for number, each in enumerate(mistakes, 1):
        axes = figure.add_subplot(down, across, number)
        axes.imshow(decode(Path(each.name), _SIDE, reading.model_copy(update={"fit": "pad"})))
        given = f"{each.prediction} ({each.probabilities[each.prediction]:.2f})"
        lines = [f"is {each.label}", f"labelled {given}", f"{each.domain}: {Path(each.name).name}"]
        axes.set_title("\n".join(shown(line)[:34] for line in lines), fontsize=8, parse_math=False)
        axes.set_axis_off()
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The CSV file has the name in full.
        figure.savefig(content, format="png", dpi=110, metadata={"Title": _TITLE, "Software": None})
    return content.getvalue()


def is_sheet(path: Path) -> bool:
    return _TITLE.encode() in first_bytes(path, 300)
