"""Reading folders by a layout that names each level, such as `domain/split/class`."""

from collections.abc import Iterator
from pathlib import Path

from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Item, split_hinted


def read_layout(file_index: FileIndex, root: Path, layout: str, only_domain: str) -> dict[str, list[Item]]:
    """Folders below the last level may have any depth. A domain need not have the level `split`."""

    def walk(folder: Path, levels: list[str], domain: str, known: Item) -> Iterator[tuple[str, Item]]:
        """`known` is what the folders above have told of the images."""
        if not levels:
            images = file_index.images_below(folder) if known.label is None else file_index.images_of_class(folder)
            yield from ((domain, Item(path, *known[1:])) for path in images)
            return
        if "domain" not in levels:
            yield from ((domain, Item(path, *known[1:])) for path in file_index.entries(folder).images)
        for child in file_index.folders(folder):
            level, *rest = levels
            if level == "split" and (named := split_hinted(child.name)):
                yield from walk(child, rest, domain, known._replace(split=named))
                continue
            if level == "split":
                level, *rest = rest or ["any"]
            inner = known
            if level == "class":
                inner = known._replace(label=child.name)
            elif level == "group" and file_index.reading.group_by in ("auto", "folder"):
                inner = known._replace(group=child.name)
            yield from walk(child, rest, child.name if level == "domain" else domain, inner)

    domains: dict[str, list[Item]] = {}
    for name, item in walk(root, layout.split("/"), only_domain, Item("", None)):
        domains.setdefault(name, []).append(item)
    return {name: sorted(items, key=lambda item: (item.split, item.label or "")) for name, items in domains.items()}
