"""A run's list of classes, and the task in which each of them arrives."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.names import Agreement, agree, check_classes

Held = Mapping[str, Collection[str]]  # the class names of each domain or site
_ALIKE = 0.82  # difflib's ratio. 'benign' and 'bening' reach it, and 'horse' and 'house' do not.


def agree_on_classes(held: Held, target: str | None, settings: Settings) -> Agreement:
    """A run that continues another keeps that one's classes in their order, and adds its new ones behind them."""
    earlier = settings.earlier_classes
    new = []
    if earlier and settings.growing_classes:
        offered = settings.classes or agree(held).classes
        known = agree({"": offered}, fixed=earlier).spellings
        new = [name for name in offered if name not in known]
    agreement = agree(held, target, (*earlier, *new) or settings.classes)
    check_classes(agreement, held, target, settings.classes)
    if "odd-labels" not in settings.allow:
        sources = {holder: names for holder, names in held.items() if holder != target}
        _refuse_misspellings(sources, agreement, settings)
    return agreement


def _refuse_misspellings(held: Held, agreement: Agreement, settings: Settings) -> None:
    """Look-alike names that never meet in one place may be one class. Only the user can tell."""
    if settings.classes:
        unchosen = {name for names in held.values() for name in names} - agreement.spellings.keys()
        for name in sorted(set(settings.classes) - set(agreement.spellings.values())):
            if other := _look_alike(name, unchosen):
                raise UserError(
                    f"No image has the class '{name}', but some have '{other}'. Correct `classes`, or if they differ, "
                    "use --set allow=odd-labels."
                )
        return
    places = [{agreement.spellings[name] for name in names} for names in held.values()]
    places.append(set(settings.earlier_classes))
    for name in agreement.classes:
        met = set[str]().union(*(place for place in places if name in place))
        if other := _look_alike(name, set(agreement.classes) - met):
            raise UserError(
                f"'{name}' and '{other}' would be two classes, although no domain has both. If they are one, rename "
                "either. If not, list the `classes`, or use --set allow=odd-labels."
            )


def _look_alike(name: str, others: Iterable[str]) -> str | None:
    """One that is a slip of the keys away. Names that differ in their numbers, such as grades, are meant to."""
    for other in get_close_matches(name, sorted(others), cutoff=_ALIKE):
        changed = (Counter(name) - Counter(other)) + (Counter(other) - Counter(name))
        if changed.total() <= 2 and re.findall(r"\d+", other) == re.findall(r"\d+", name):
            return other
    return None


def arrival_tasks(classes: Sequence[str], order: Sequence[str], held: Held, settings: Settings) -> tuple[int, ...]:
    """For each class, the first task whose domain has it; one beyond the last if none has. Empty if all are 0."""
    if not settings.growing_classes:
        return ()
    first = len(settings.earlier_domains)
    earlier = settings.class_tasks or (0,) * len(settings.earlier_classes)
    arrived = {name: task for name, task in zip(settings.earlier_classes, earlier, strict=False) if task < first}
    for task in range(first, len(order)):
        arrived = dict.fromkeys(held.get(order[task], ()), task) | arrived
    tasks = tuple(arrived.get(name, len(order)) for name in classes)
    return tasks if any(tasks) else ()
