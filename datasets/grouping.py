"""Groups: the images of one patient or lesion, which must stay on one side of every split."""

from collections import defaultdict

from fedshift.common.errors import UserError
from fedshift.common.text import counted, shown
from fedshift.datasets.items import Item
from fedshift.datasets.survey import Survey

Domains = dict[str, list[Item]]


def with_groups(survey: Survey, domains: Domains) -> Domains:
    """A manifest and a layout have given their groups already. This adds those of `group-by=folder`."""
    asked = survey.reading.group_by
    if asked == "none" or _has_groups(domains):
        return domains
    if asked == "auto":
        if _lie_below_their_classes(survey, domains):
            survey.notes.append("If the folders below the classes are patients, keep each whole with group-by=folder.")
        return domains
    if asked != "folder":
        raise UserError(f"group-by={shown(asked)} names a manifest's column, but this data has none with any values.")
    grouped = {name: [i._replace(group=_folder(survey, i)) for i in items] for name, items in domains.items()}
    if not _has_groups(grouped) and any(item.label for items in domains.values() for item in items):
        raise UserError("group-by=folder needs a folder for each patient below the class, but there is none.")
    return grouped


def _lie_below_their_classes(survey: Survey, domains: Domains) -> bool:
    """Whether most labelled images are in further folders below their class's."""
    if not any(survey.entries(folder).folders for folder in survey.class_folders):
        return False
    items = [item for items in domains.values() for item in items if item.label]
    nested = sum(item.path.rpartition("/")[0] not in survey.class_folders for item in items)
    return 2 * nested > len(items)


def _has_groups(domains: Domains) -> bool:
    return any(item.group for items in domains.values() for item in items)


def _folder(survey: Survey, item: Item) -> str | None:
    """In a manifest, it is the folder that holds the image, unless that is named after the class."""
    folder = item.path.rpartition("/")[0]
    if not survey.class_folders:
        name = folder.rpartition("/")[2]
        return None if name == item.label else name
    below = None
    while folder and folder not in survey.class_folders:
        folder, _, below = folder.rpartition("/")
    return below if folder else None


def count_groups(items: list[Item]) -> int:
    return len({item.group for item in items} - {None})


def crossing_groups(domains: Domains) -> list[tuple[str, str]]:
    """The domain and the name of each group that the data's own split parts."""
    splits = defaultdict(set)
    for name, items in domains.items():
        for item in items:
            if item.group:
                splits[name, item.group].add(item.split)
    return [key for key, found in splits.items() if len(found) > 1]


def warn_of_groups(domains: Domains) -> list[str]:
    warnings = []
    if crossing := crossing_groups(domains):
        warnings.append(
            f"The data's own split parts {counted(len(crossing), 'group')}, which flatters the scores. "
            "`fedshift data check` names them."
        )
    for name, items in domains.items():
        if 0 < (bare := sum(item.group is None for item in items)) < len(items):
            warnings.append(f"In '{name}', {counted(bare, 'image')} without a group each count as their own.")
    return warnings
