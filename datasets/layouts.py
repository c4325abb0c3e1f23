"""Reading folders by a layout that names each level, such as `domain/split/class`."""

from collections.abc import Iterator
from pathlib import Path

from fedshift.datasets.items import Item, Split, split_hinted
from fedshift.datasets.survey import Survey


def read_layout(survey: Survey, root: Path, layout: str, only_domain: str) -> dict[str, list[Item]]:
    """Folders below the last level only group images. A domain need not have the level `split`."""

    def walk(
        folder: Path, levels: list[str], domain: str, label: str | None, split: Split
    ) -> Iterator[tuple[str, Item]]:
        if not levels:
            images = survey.images_below(folder) if label is None else survey.images_of_class(folder)
            yield from ((domain, Item(path, label, split)) for path in images)
            return
        if "domain" not in levels:
            yield from ((domain, Item(path, label, split)) for path in survey.entries(folder).images)
        for child in survey.folders(folder):
            level, *rest = levels
            if level == "split" and (named := split_hinted(child.name)):
                yield from walk(child, rest, domain, label, named)
                continue
            if level == "split":
                level, *rest = rest or ["any"]
            inner_domain = child.name if level == "domain" else domain
            yield from walk(child, rest, inner_domain, child.name if level == "class" else label, split)

    domains: dict[str, list[Item]] = {}
    for name, item in walk(root, layout.split("/"), only_domain, None, "train"):
        domains.setdefault(name, []).append(item)
    return {name: sorted(items, key=lambda item: (item.split, item.label or "")) for name, items in domains.items()}
