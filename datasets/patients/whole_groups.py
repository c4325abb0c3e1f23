"""Groups: the images of one patient or lesion, which must stay on one side of every split."""

from collections import defaultdict

from fedshift.common.config.reading import FileSettings
from fedshift.common.errors import UserError
from fedshift.common.text import counted, shown
from fedshift.datasets.reading.items import Item

Domains = dict[str, list[Item]]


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


def require_whole_groups(domains: Domains, settings: FileSettings, follows_the_split: bool = True) -> None:
    """Refuse data in which a patient would be trained on and scored."""
    if follows_the_split and "parted-groups" not in settings.allow and (crossing := crossing_groups(domains)):
        raise UserError(
            f"The data's own split parts {counted(len(crossing), 'group')}, such as '{shown(crossing[0][1])}' in "
            f"'{shown(crossing[0][0])}', which would flatter the scores. Mend the split, have a table's replaced with "
            "--set split-column=none, or follow it all the same with --set allow=parted-groups."
        )
    for name, items in domains.items():
        bare = [item.path for item in items if item.label and not item.group]
        if bare and count_groups(items) and "missing-groups" not in settings.allow:
            raise UserError(
                f"In '{shown(name)}', some images have a patient, but {len(bare):,} have none, such as "
                f"{shown(bare[0])}. Merged cells, and formulas without a saved value, are empty to a program. "
                "Fill them in, or let each such image count alone with --set allow=missing-groups."
            )
