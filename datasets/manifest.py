"""Reading a manifest: a table with each image's path, label and, optionally, domain, split and group."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.names import number_key
from fedshift.common.text import shown, some
from fedshift.datasets import formats
from fedshift.datasets.items import Item, Listing, Split, in_folder_order, split_named
from fedshift.datasets.survey import Survey
from fedshift.datasets.tables import Table, read_table

_NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "?", "-")  # what other programs write into an empty cell


def list_manifest(survey: Survey, manifest: Path) -> Listing:
    """Without a domain column, the one domain has an empty name."""
    table = read_table(survey, manifest, needed=("path", "label"))
    survey.lists.append(manifest)
    labels = _labels(survey, [row["label"] for _, row in table.rows])
    domains = survey.rows
    spellings: dict[str, str] = {}  # A domain keeps the first of its spellings.
    for where, row, file in _listed_files(survey, manifest, table):
        if row.get("domain") == "":
            raise UserError(f"{where}: the domain is empty. Fill it in, or remove the row.")
        if hidden := [column for column in ("label", "domain") if any(char < " " for char in row.get(column, ""))]:
            raise UserError(f"{where}: the {hidden[0]} {row[hidden[0]]!r} holds a control character. Remove it.")
        domain = unicodedata.normalize("NFC", row.get("domain", ""))
        domain = spellings.setdefault(number_key(domain), domain)
        group = None if row.get("group", "").lower() in ("", *_NO_VALUE) else number_key(row["group"])
        domains.setdefault(domain, []).append(Item(file, labels[row["label"]] or None, _split(row, where), group))
    columns = ", ".join(f"{role} in '{shown(name)}'" for role, name in table.columns.items())
    survey.form = f"a manifest ({columns}{'' if 'domain' in table.columns else '; domain-column would name a domain'})"
    return {name: in_folder_order(items).copy for name, items in domains.items()}


def listed_images(survey: Survey, manifest: Path) -> list[str]:
    """In the manifest's order, whatever else it says of them."""
    return [file for _, _, file in _listed_files(survey, manifest, read_table(survey, manifest, needed=("path",)))]


def _listed_files(survey: Survey, manifest: Path, table: Table) -> Iterator[tuple[str, dict[str, str], str]]:
    """Each file with its row, and where that stands. A folder stands for the images in it."""
    finder = _Finder(survey, manifest.parent)
    lines = dict[str, int]()
    for line, row in table.rows:
        where = f"{manifest}, line {line}"
        if not row["path"]:
            raise UserError(f"{where}: the path is empty. Fill it in, or remove the row.")
        path = finder.locate(row["path"], where)
        files = [path]
        if Path(path).is_dir():
            files = survey.images_below(path)
            survey.roots.append(Path(path))
        for file in files:
            if lines.setdefault(file, line) != line:
                raise UserError(f"{where}: {shown(row['path'])} is already listed on line {lines[file]}.")
            if survey.reading.ignore and any(map(survey.is_ignored, [*Path(row["path"]).parts, Path(file).name])):
                survey.passed_over[formats.IGNORED].append(file)
            else:
                yield where, row, file
    if not lines:
        raise UserError(f"{manifest} lists no images.")
    for folder in sorted({file.rpartition("/")[0] for file in lines}):
        if Path(folder).is_dir() and os.access(folder, os.R_OK):
            survey.passed_over[formats.UNLISTED] += [
                path for path in survey.entries(folder).images if path not in lines
            ]


def _split(row: dict[str, str], where: str) -> Split:
    if (split := split_named(row.get("split") or "train")) is None:
        raise UserError(
            f"{where}: the split is '{shown(row['split'])}'. It must be train, validation, test or empty. "
            "If that column means something else, use --set split-column=none."
        )
    return split


def _labels(survey: Survey, written: list[str]) -> dict[str, str]:
    """From each way in which a label is written to the commonest. Single letters keep their case: 'a' is not 'A'."""
    composed = {label: unicodedata.normalize("NFC", label) for label in set(written)}
    counts = Counter(composed[label] for label in written)
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], len(label), label)):
        apart = (len(label) == 1 and label.isalpha()) or label in survey.reading.classes
        spellings[f"exactly {label}" if apart else number_key(label)].append(label)
    chosen = {label: same[0] for same in spellings.values() for label in same}
    for label, common in sorted(chosen.items()):
        if label != common:
            survey.notes.append(f"The label '{shown(label)}' is read as '{shown(common)}'.")
        elif (bare := label.rstrip(".,;:")) != label and bare in chosen:
            survey.notes.append(f"'{shown(label)}' and '{shown(bare)}' count as two classes. If they are one, mend it.")
        elif label.lower() in _NO_VALUE:
            survey.notes.append(f"'{label}' counts as a class. If it stands for no label, remove those rows.")
    return {label: chosen[form] for label, form in composed.items()}


class _Finder:
    """From what a manifest says to the file. It may have been written on another system, or hold mere ids."""

    def __init__(self, survey: Survey, folder: Path) -> None:
        self._survey, self._folder = survey, folder
        self._by_folder: dict[Path, dict[str, list[str]]] = {}

    def locate(self, written: str, where: str) -> str:
        """A file that is not found keeps its path, so that it is named with the other unreadable ones."""
        forms = [written, *(unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))]
        for form in forms:
            if os.path.lexists(path := os.path.normpath(self._folder / form)):
                return path
        found = self._by_name(forms[1])
        if len(found) > 1:
            raise UserError(f"{where}: {shown(written)} may be any of {some(found, 3)}. Write out its path.")
        return found[0] if found else os.path.normpath(self._folder / written)

    def _by_name(self, written: str) -> list[str]:
        """The images with that name or stem in the folder that it gives. A bare name may lie in any folder below."""
        path = Path(os.path.normpath(self._folder / written))
        if path.parent not in self._by_folder:
            self._by_folder[path.parent] = _index(
                self._survey.entries(path.parent).images if path.parent.is_dir() else []
            )
        key = _name_key(path.name)
        return self._by_folder[path.parent].get(key) or ([] if "/" in written else self._anywhere.get(key, []))

    @cached_property
    def _anywhere(self) -> dict[str, list[str]]:
        at_the_top = self._folder == Path(self._folder.anchor)  # as a container's /data is
        return _index([] if at_the_top else self._survey.images_below(self._folder))


def _index(images: list[str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for image in images:
        name = image.rpartition("/")[2]
        for key in {_name_key(name), _name_key(name.rpartition(".")[0])}:
            index[key].append(image)
    return index


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
