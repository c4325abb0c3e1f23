"""A run's list of classes, and the task in which each of them arrives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from fedshift.common.config.settings import Settings
from fedshift.common.names import Agreement, agree, check_classes

Held = Mapping[str, Collection[str]]  # the class names of each domain or site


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
    doubts = [
        f"'{name}' is learnt as a new class. If it is the model's '{close[0]}', rename it and run again."
        for name in new
        if (close := get_close_matches(name, earlier, n=1, cutoff=0.8))
    ]
    return replace(agreement, notes=[*agreement.notes, *doubts])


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
