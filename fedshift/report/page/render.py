"""Filling the template, without naming any place on the machine."""

import re
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context

from fedshift.report import figures
from fedshift.report.contents import ranked
from fedshift.report.groups import Benchmark, short_name
from fedshift.report.page import models
from fedshift.report.page.benchmarks import Inspecting, of_benchmark
from fedshift.report.subjects import Subjects

_FOLDERS_OF_A_PATH = re.compile(r"(?<![^\s='\"(\[`])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


def as_page(subjects: Subjects, against: str | None, inspecting: Inspecting) -> str:
    places = _places(subjects)
    with rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the name in full.
        sections = [models.of_comparison(comparison) for comparison in subjects.comparisons]
        for record in subjects.changed_models:
            sections.append(models.of_model(record, f"{short_name(record.benchmark[1])}: {record.run.folder.name}"))
        for benchmark in subjects.benchmarks:
            sections.append(of_benchmark(_relabelled(ranked(benchmark), places), against, inspecting))
    templates = Environment(
        loader=PackageLoader("fedshift.report.page", ""),
        autoescape=True,
        trim_blocks=True,
        undefined=StrictUndefined,
        finalize=partial(_shown, places),
    )
    return templates.get_template("page.html").render(notes=subjects.notes, sections=sections)


def _places(subjects: Subjects) -> list[str]:
    """The folders around the runs and the files that they name, longest first. A pattern alone would trip on spaces."""
    records = [*subjects.changed_models, *(comparison.first for comparison in subjects.comparisons)]
    records += [record for benchmark in subjects.benchmarks for record in benchmark.records]
    paths = [Path(str(value)) for record in records for value in (record.run.folder, *record.config.values())]
    places = {f"{parent}/" for path in paths if path.is_absolute() for parent in path.parents[:-2]}
    return sorted(places, key=len, reverse=True)


def _without_places(places: list[str], text: str) -> str:
    for place in places:
        text = text.replace(place, "")
    return _FOLDERS_OF_A_PATH.sub("", text)


def _shown(places: list[str], value: object) -> object:
    if isinstance(value, bytes):
        return value.decode()
    return _without_places(places, value) if type(value) is str else value  # A macro gives a subclass.


def _relabelled(benchmark: Benchmark, places: list[str]) -> Benchmark:
    """The labels are also drawn into pictures."""
    rows = [replace(row, label=_without_places(places, row.label)) for row in benchmark.groups]
    return replace(benchmark, groups=rows)
