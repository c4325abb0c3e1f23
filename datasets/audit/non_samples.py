"""Finding files among the images that are probably no samples: masks, overlays, thumbnails and blanks."""

import re

import numpy as np

from fedshift.common.config.reading import FileSettings
from fedshift.common.errors import UserError
from fedshift.common.text import counted, shown
from fedshift.datasets.reading.items import Item

_WORDS = "masks?|seg|segmentations?|gt|groundtruth|annotations?|overlays?|thumbs?|thumbnails?|superpixels"
_TELLTALE = re.compile(rf"(?<![a-z])(?:{_WORDS})(?![a-z])")


def non_samples_by_name(items: list[Item]) -> list[str]:
    """Images with a telltale word in their name, or in a folder below their class.

    A class of face masks has that word throughout, so it counts only where other images of the class lack it.
    """
    found: dict[str | None, list[str]] = {}
    has_others = set()
    for item in items:
        folder, _, name = item.path.rpartition("/")
        folder = folder.rpartition("/")[2]
        if _TELLTALE.search(name.lower()) or (folder != item.label and _TELLTALE.fullmatch(folder.lower())):
            found.setdefault(item.label, []).append(item.path)
        else:
            has_others.add(item.label)
    return [path for label, paths in found.items() if label in has_others and not _is_telltale(label) for path in paths]


def non_samples_by_content(items: list[Item], images: np.ndarray) -> dict[str, str]:
    """Images of one shade, and black-and-white ones in a domain of which at least a third is not."""
    blank, two_tone = [], []
    for item, image in zip(items, images, strict=True):
        if image.min() == image.max():
            blank.append(item.path)
        elif ((image < 8) | (image >= image.max() - 8)).mean() > 0.93 and (image < 8).mean() > 0.3:
            two_tone.append(item.path)
    masks = two_tone if 3 * (len(two_tone) + len(blank)) <= 2 * len(items) else []
    return dict.fromkeys(blank, "it is blank") | dict.fromkeys(masks, "it has only two shades, like a mask")


def refuse_masks(domains: dict[str, list[Item]], settings: FileSettings) -> None:
    if "masks" not in settings.allow and (suspicion := suspect_masks(domains) or _suspect_folder(domains)):
        raise UserError(f"{suspicion} If they are samples, use --set allow=masks.")


def suspect_masks(domains: dict[str, list[Item]]) -> str:
    """What can be told without opening a file. Empty if nothing is suspect."""
    if not (paths := [path for items in domains.values() for path in non_samples_by_name(items)]):
        return ""
    return (
        f"{counted(len(paths), 'image')} may be masks or other non-samples, such as {shown(paths[0])}. "
        "If so, pass them over, as in --set 'ignore=*_mask*'."
    )


def _suspect_folder(domains: dict[str, list[Item]]) -> str:
    """A domain or a class with a telltale word, beside one without. Empty if there is none."""
    classes = {item.label for items in domains.values() for item in items if item.label}
    for names in (domains.keys(), classes):
        telltale = sorted(filter(_is_telltale, names))
        if 0 < len(telltale) < len(names):
            name = shown(telltale[0])
            return f"'{name}' may hold masks or other non-samples. If so, pass them over with --set 'ignore={name}'."
    return ""


def _is_telltale(name: str | None) -> bool:
    return bool(name and _TELLTALE.search(name.lower()))
