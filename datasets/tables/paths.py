"""From what a table says to the file. It may have been written on another system, or hold mere ids."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from fedshift.common.errors import UserError
from fedshift.common.text import shown, some
from fedshift.datasets.reading.file_index import FileIndex


class Finder:
    def __init__(self, file_index: FileIndex, folder: Path) -> None:
        self._survey, self._folder = file_index, folder
        self._by_folder: dict[Path, dict[str, list[str]]] = {}

    def locate(self, written: str, where: str) -> str:
        """A file that is not found keeps its path, so that it is named with the other unreadable ones."""
        found = self._find(written)
        if len(found) > 1:
            raise UserError(f"{where}: {shown(written)} may be any of {some(found, 3)}. Write out its path.")
        return found[0] if found else os.path.normpath(self._folder / written)

    def images_at(self, written: str) -> list[str]:
        """The one file that it names, or the images in the folder that it names."""
        found = self._find(written)
        if len(found) != 1:
            return []
        return self._survey.images_below(found[0]) if os.path.isdir(found[0]) else found  # noqa: PTH112

    def _find(self, written: str) -> list[str]:
        forms = [written, *(unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))]
        for form in forms:
            if os.path.lexists(path := os.path.normpath(self._folder / form)):
                return [path]
        return self._in_its_folder(forms[1]) or self._below(forms[1])

    def _in_its_folder(self, written: str) -> list[str]:
        """The images with that name or stem in the folder that it gives."""
        path = Path(os.path.normpath(self._folder / written))
        if path.parent not in self._by_folder:
            images = self._survey.entries(path.parent).images if path.parent.is_dir() else []
            self._by_folder[path.parent] = _index(images)
        return self._by_folder[path.parent].get(_name_key(path.name), [])

    def _below(self, written: str) -> list[str]:
        """A bare name may lie in any folder below. A path from another machine must end like the file's own."""
        folder, _, name = written.rpartition("/")
        named = self._anywhere.get(_name_key(name), [])
        if not folder:
            return named
        is_foreign = written.startswith("/") or ":/" in written
        return [image for image in named if is_foreign and _name_key(written).endswith(self._own_path(image))]

    def _own_path(self, image: str) -> str:
        return _name_key(image.removeprefix(str(self._folder)))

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
