"""The groups of images that are to be labelled. They are found as a run finds them, but need no labels."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedshift.common.config.reading import Reading
from fedshift.common.errors import UserError
from fedshift.common.names import match_domain
from fedshift.common.text import shown
from fedshift.datasets.images.frames import file_and_frame
from fedshift.datasets.patients.search import with_groups
from fedshift.datasets.patients.whole_groups import Domains
from fedshift.datasets.reading.dataset import read_dataset
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.file_types import TABLES
from fedshift.datasets.reading.items import Item
from fedshift.datasets.tables.manifest import unlabelled_items


def group_names(given: Sequence[Path], reading: Reading, classes: Sequence[str]) -> dict[Path, str]:
    """For each file that has a group. Two domains may use one id for two patients, who are then `domain/id`."""
    if missing := [path for path in given if not path.exists()]:
        raise UserError(f"{shown(missing[0])} does not exist.")
    manifests = [path for path in given if path.suffix.lower() in TABLES and not path.is_dir()]
    others = [path for path in given if path not in manifests]
    spellings: dict[str, str] = {}
    readings = [_as_one_heap(others, reading, classes, spellings)] if others else []
    readings += [_as_a_run_reads(path, reading) for path in others if path.is_dir()]
    readings += [_as_listed(manifest, reading, spellings) for manifest in manifests]
    found = {
        Path(file_and_frame(item.path)[0]): (domain, item.group)
        for domains in readings
        for domain, items in domains.items()
        for item in items
        if item.group
    }
    if not found:
        raise UserError(
            "No image has a group, such as a patient. Give a manifest with a column such as patient_id, or name a "
            "column or a DICOM tag with --set group-by=NAME. If each folder is a patient, use --set group-by=folder."
        )
    uses = Counter(group for _, group in set(found.values()))
    names = {}
    for file, (domain, group) in found.items():
        written = spellings.get(group, group)
        names[file] = f"{domain}/{written}" if domain and uses[group] > 1 else written
    return names


def _as_listed(manifest: Path, reading: Reading, spellings: dict[str, str]) -> Domains:
    file_index = FileIndex(reading)
    domains = with_groups(file_index, unlabelled_items(file_index, manifest), manifest)
    spellings |= file_index.group_spellings
    return {name or str(manifest): items for name, items in domains.items()}


def _as_a_run_reads(folder: Path, reading: Reading) -> Domains:
    try:
        return read_dataset(folder, reading).domains
    except UserError:  # Images without labels need not lie in folders that a run could read.
        if reading.layout:
            raise
        return {}


def _as_one_heap(given: Sequence[Path], reading: Reading, classes: Sequence[str], spellings: dict[str, str]) -> Domains:
    """Whatever the folders stand for. One that is named after a class is no patient's."""
    file_index = FileIndex(reading)
    file_index.roots += [path for path in given if path.is_dir()]
    file_index.lists += [path for path in given if not path.is_dir()]  # Any of these may be DICOM.
    files = [*file_index.lists, *(Path(file) for root in file_index.roots for file in file_index.images_below(root))]
    items = [Item(str(file), file.parent.name if match_domain(file.parent.name, classes) else None) for file in files]
    top = Path(os.path.commonpath([path.absolute() for path in given]))
    domains = with_groups(file_index, {"": items}, top)
    spellings |= file_index.group_spellings
    return domains
