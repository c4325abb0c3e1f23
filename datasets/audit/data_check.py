"""What `fedshift data check` finds out about a dataset. Whether it passes is decided by the code of a run."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.names import agree
from fedshift.common.scenarios.adaptation import Adaptation
from fedshift.common.storage.formats import DATA_CHECK
from fedshift.datasets.audit.contact_sheet import SIDE, draw_sheet
from fedshift.datasets.audit.near_duplicates import near_duplicates
from fedshift.datasets.audit.non_samples import non_samples_by_content, non_samples_by_name
from fedshift.datasets.images.pixel_cache import cached_pixels
from fedshift.datasets.partition.clients import TooManyClientsError
from fedshift.datasets.partition.corpus import corpus_of
from fedshift.datasets.partition.simulated_data import deal
from fedshift.datasets.patients.whole_groups import count_groups, crossing_groups
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.dataset import read_dataset
from fedshift.datasets.reading.items import Item
from fedshift.datasets.scenarios import partitioner_for

_NO_LABEL = "(no label)"
_ONE_CLIENT = {"clients": 1, "new_clients": 0, "transition": 1.0}


class Check:
    """Unless the user `chose_scenario`, it is adaptation if a domain lacks labels, and that domain is the target.

    Unless the user `chose_clients`, data that is too small for their number passes, with advice.
    """

    def __init__(self, settings: Settings, chose_scenario: bool, chose_clients: bool) -> None:
        self.settings = settings.model_copy(update={"image_size": SIDE, "augment": "none"})
        self.dataset = dataset = read_dataset(Path(str(settings.data)), settings, settings.domains)
        self.advice: list[str] = []
        self.refusal = self._try_a_run(chose_scenario, chose_clients)
        self.agreement = agree(dataset.labels, fixed=settings.classes)
        self.pixels = {}
        self.unreadable = dict[str, str]()
        for name in dataset.domains:
            items = dataset.keep(name, lambda item: self._class(item) != "", file_types.OTHER_CLASS)
            self.pixels[name], bad = cached_pixels([item.path for item in items], SIDE, settings)
            self.unreadable |= bad
            dataset.keep(name, lambda item: item.path not in self.unreadable, file_types.UNREADABLE)

    def _try_a_run(self, chose_scenario: bool, chose_clients: bool) -> str | None:
        settings = self.settings
        bare = [name for name, items in self.dataset.domains.items() if any(item.label is None for item in items)]
        if not chose_scenario and bare and len(self.dataset.domains) > 1:
            settings = settings.model_copy(update={"scenario": Adaptation.name, "target": bare[0]})
            self.advice.append(f"'{bare[0]}' lacks labels, so only adaptation can use it: --target {bare[0]}.")
        try:
            corpus = corpus_of(self.dataset.copy(), settings, partitioner_for(settings).target_among)
            try:
                deal(corpus, settings)
            except TooManyClientsError as error:
                if chose_clients:
                    raise
                deal(corpus, settings.model_copy(update=_ONE_CLIENT))
                self.advice.append(f"An incremental simulation needs fewer clients than the default. {error}")
        except UserError as error:
            return str(error)
        return None

    def _class(self, item: Item) -> str | None:
        """Empty for a class that was not chosen."""
        return item.label and self.agreement.spellings.get(item.label, "")

    def report(self) -> dict[str, Any]:
        dataset, classes = self.dataset, self.agreement.classes
        findings = {
            "reading": dataset.describe(classes),
            "refusal": self.refusal,
            "classes": list(classes),
            "domains": {name: self._counts(items) for name, items in sorted(dataset.domains.items())},
            "unreadable": [{"path": path, "reason": reason} for path, reason in self.unreadable.items()],
            "passed_over": [*dataset.passed_over[file_types.OTHER_FORMAT], *dataset.passed_over[file_types.VOLUME]],
            "not_used": {reason: paths for reason, paths in dataset.passed_over.items() if paths},
            "non_samples": [{"path": path, "reason": reason} for path, reason in self._non_samples().items()],
            "duplicates": self._duplicates(),
            "near_duplicates": self._near_duplicates(),
            "crossing_groups": [{"domain": name, "group": group} for name, group in crossing_groups(dataset.domains)],
            "notes": [*self.agreement.notes, *dataset.notes],
            "advice": self.advice,
        }
        return DATA_CHECK.stamped(findings)

    def _counts(self, items: list[Item]) -> dict[str, Any]:
        counts = Counter(map(self._class, items))
        splits = Counter(item.split for item in items)
        unlabelled = counts.pop(None, 0)
        return {
            "images": len(items),
            **{split: splits[split] for split in ("train", "validation", "test")},
            "unlabelled": unlabelled,
            "classes": {label: counts[label] for label in self.agreement.classes if label in counts},
            "groups": count_groups(items),
            "by_split": {
                split: dict(Counter(self._class(item) or _NO_LABEL for item in items if item.split == split))
                for split in ("train", "validation", "test")
                if splits[split]
            },
            "missing_classes": [label for label in self.agreement.classes if counts and label not in counts],
        }

    def _non_samples(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, items in self.dataset.domains.items():
            found |= non_samples_by_content(items, self.pixels[name].images)
            found |= dict.fromkeys(non_samples_by_name(items), "it is named like a mask or a thumbnail")
        return found

    def _duplicates(self) -> list[dict[str, Any]]:
        groups: dict[int, list[tuple[str, Item]]] = defaultdict(list)
        for name, items in self.dataset.domains.items():
            for digest, item in zip(self.pixels[name].digests.tolist(), items, strict=True):
                groups[digest].append((name, item))
        return [
            {
                "paths": [item.path for _, item in group],
                "across_splits": len({item.split for _, item in group}) > 1,
                "across_domains": len({name for name, _ in group}) > 1,
                "across_classes": len({self._class(item) for _, item in group} - {None}) > 1,
            }
            for group in groups.values()
            if len(group) > 1
        ]

    def _near_duplicates(self) -> list[list[str]]:
        """Across the data's own split, within a domain. Exact copies are among the duplicates."""
        found = []
        for name, items in self.dataset.domains.items():
            pixels = self.pixels[name]
            for held, train in near_duplicates(
                pixels.images, np.array([item.split != "train" for item in items], bool)
            ):
                if pixels.digests[held] != pixels.digests[train]:
                    found.append([items[held].path, items[train].path])
        return found

    def draw(self, path: Path) -> bytes:
        rows: dict[tuple[str, str], list[int]] = defaultdict(list)
        for name, items in self.dataset.domains.items():
            for row, item in enumerate(items):
                rows[name, self._class(item) or _NO_LABEL].append(row)
        return draw_sheet({name: pixels.images for name, pixels in self.pixels.items()}, rows, path)
