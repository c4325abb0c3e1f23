"""Deciding, before any training, which stages are masked. A sum over one client is that client's own."""

from collections import defaultdict

from fedshift.common.errors import UserError
from fedshift.common.method import Method, Stage, Turn
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.privacy.rules import LARGEST_GROUP, can_be_masked, is_protected, masks_scores, masks_sum
from fedshift.common.protocol.records import WEIGHTS
from fedshift.server_app.schedule import Schedule


def plan_masks(schedule: Schedule, method: type[Method], feature_sums: list[str], shares_sums: bool) -> MaskingPlan:
    """`feature_sums` are the records that the clients are asked for outside the stages."""
    settings = schedule.settings
    masked = defaultdict[str, list[int]](list)
    unmasked = defaultdict[str, dict[str, list[int]]](dict)

    def let_out(record: str, clients: list[str], task: int) -> None:
        for client in clients:
            unmasked[record][client] = sorted({*unmasked[record].get(client, ()), task})

    declared = {name for stage in method.server.declared_stages for name in stage.returns}
    undeclared = method.sends.keys() - declared if can_be_masked(method.server) else {WEIGHTS, *method.sends}
    for task in range(len(settings.earlier_domains), len(schedule.tasks)):
        _refuse_too_many([name for name in schedule.scorers(task) if masks_scores(settings, name)])
        for stage in method.server.declared_stages:
            if stage.to not in schedule.audiences(Turn(task)):
                continue
            is_masked = _is_masked(schedule, method, stage, task)
            if is_masked:
                masked[stage.name].append(task)
            for record, sent in stage.returns.items():
                if sent.reduce == "gather" or not is_masked:
                    let_out(record, _may_be_asked(schedule, stage, task), task)
        for record in sorted(undeclared):
            let_out(record, [member.name for member in schedule.roster.members if member.train[task]], task)

    summarisers = list(schedule.summarisers())
    for record in feature_sums:
        if masks_sum(settings, len(summarisers)):
            masked[record].append(task)
        elif settings.secure_aggregation is not True:
            let_out(record, summarisers, task)
    return MaskingPlan(tasks=schedule.tasks, masked=masked, unmasked=unmasked, shares_sums=shares_sums)


def _is_masked(schedule: Schedule, method: type[Method], stage: Stage, task: int) -> bool:
    settings = schedule.settings
    group = schedule.recipients(stage, Turn(task))
    has_sums = is_protected(stage) and any(sent.reduce != "gather" for sent in stage.returns.values())
    is_possible = can_be_masked(method.server) and masks_sum(settings, len(group))
    if not (has_sums and (is_possible or settings.secure_aggregation is True)):
        return False
    _refuse_too_many(list(group))
    if (count := sum(images >= settings.min_shard for images in group.values())) < settings.min_group:
        raise UserError(
            f"For '{schedule.tasks[task]}', the stage '{stage.name}' has {count} client(s) with enough images, "
            f"but a masked sum needs min-group={settings.min_group}. If each domain is at one site, use "
            "--scenario cross-silo."
        )
    return True


def _may_be_asked(schedule: Schedule, stage: Stage, task: int) -> list[str]:
    """In any round of the task."""
    if stage.to in ("sampled", "sampled-arrivals", "one-source"):
        sizes = schedule.images_for(stage, task)
        return [name for name, images in sizes.items() if images and name != schedule.roster.target]
    return list(schedule.recipients(stage, Turn(task)))


def _refuse_too_many(clients: list[str]) -> None:
    if len(clients) > LARGEST_GROUP:
        raise UserError(
            f"A masked sum over {len(clients)} clients is above the limit of {LARGEST_GROUP}. "
            "Use fewer, or --set secure-aggregation=false."
        )
