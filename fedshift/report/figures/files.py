"""A benchmark's figures as PDF and SVG files."""

import io
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from fedshift.common.errors import UserError
from fedshift.common.storage.files import Output
from fedshift.report.figures import images, settings, training
from fedshift.report.figures.drawing import STYLE
from fedshift.report.groups import Benchmark

_CREATOR = "fedshift report"
_WITHOUT_A_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_OF_BENCHMARKS = {
    "learning-curves": training.learning_curves,
    "task-by-domain": training.heat_maps,
    "spread-by-domain": training.box_plots,
    "accuracy-against-bytes": training.traffic,
    "images-by-class": images.class_counts,
}
Named = Iterator[tuple[str, Figure | None]]


def folders_for(benchmarks: list[Benchmark], root: Path) -> list[tuple[Benchmark, Path]]:
    """A folder for each benchmark, named after its dataset and scenario. A repeated name gets its domains too."""
    if root.exists() and not root.is_dir():
        raise UserError(f"--figures needs a folder, but {root} is a file.")
    short = [_slug(f"{Path(each.dataset).name} {each.scenario.name}") for each in benchmarks]
    names = [
        name if short.count(name) == 1 else _slug(" ".join([name, *each.domains]))
        for name, each in zip(short, benchmarks, strict=True)
    ]
    return list(zip(benchmarks, (root / name for name in _numbered(names)), strict=True))


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:120].strip("-")


def _numbered(names: list[str]) -> list[str]:
    """A repeated name gets a number, after a sign that no slug has."""
    return [
        f"{name}_{names[:place].count(name) + 1}" if name in names[:place] else name for place, name in enumerate(names)
    ]


def write_figures(
    benchmark: Benchmark, folder: Path, inspected: int, device: str = "auto", trust_code: bool = False
) -> tuple[list[str], list[str]]:
    """Return the names of the figures, and why any are missing. The `inspected` best rows get t-SNE."""
    folder.mkdir(parents=True, exist_ok=True)
    names: list[str] = []
    remarks: list[str] = []
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the name in full.
        for name, figure in chain(
            _of_scores(benchmark), _of_features(benchmark, inspected, device, trust_code, remarks)
        ):
            if figure is not None:
                _save(figure, folder, name)
                names.append(name)
    return names, remarks


def _of_scores(benchmark: Benchmark) -> Named:
    for name, draw in _OF_BENCHMARKS.items():
        yield name, draw(benchmark)
    for key in settings.varied_settings(benchmark):
        yield f"accuracy-by-{_slug(key)}", settings.by_setting(benchmark, key)
        yield f"curves-by-{_slug(key)}", settings.curves_by_setting(benchmark, key)


def _of_features(benchmark: Benchmark, inspected: int, device: str, trust_code: bool, remarks: list[str]) -> Named:
    if not (best := benchmark.best(inspected)):
        return
    from fedshift.report.inspection import inspect

    seen = {}
    for row in sorted(best, key=benchmark.groups.index):
        try:
            seen[row.name_of_first] = inspect(row.first, device, trust_code, by_domain=True)
        except UserError as error:
            remarks.append(f"No confusion matrix or t-SNE for {row.name_of_first}: {error}")
    if not seen:
        return
    for name, inspection in zip(_numbered(list(map(_slug, seen))), seen.values(), strict=True):
        yield f"confusion-{name}", images.confusion(inspection)
    yield "t-sne", images.embedding_grid({name: each.embeddings for name, each in seen.items()})
    yield "t-sne-by-domain", images.embedding_grid({name: each.by_domain for name, each in seen.items()})


def _save(figure: Figure, folder: Path, name: str) -> None:
    for ending, undated in _WITHOUT_A_DATE.items():
        output = Output(folder / f"{name}.{ending}", "--figures", _is_a_figure)
        content = io.BytesIO()
        figure.savefig(content, format=ending, bbox_inches="tight", metadata={"Creator": _CREATOR, **undated})
        output.write(content.getvalue())


def _is_a_figure(path: Path) -> bool:
    return _CREATOR.encode() in path.read_bytes()
