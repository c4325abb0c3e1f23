"""Which methods can run under the privacy settings, and what a run then guarantees."""

import math
from typing import Any

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.method import Method, Server, Stage
from fedshift.common.method.server import makes_up_its_stages, takes_whole_replies
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.records import CLASS_SUMS, SUMMARY, WEIGHTS
from fedshift.common.scenarios import find_scenario
from fedshift.common.text import some

SCORES = "scores"  # their name in `clear`
LEAST_TO_SHARE = 3  # With fewer real sites in a total, each could work out another's own sums from it.
LARGEST_GROUP = 100  # The work of sharing secrets grows with the cube of the group.
_ROUNDING = 1e-9


def is_protected(stage: Stage) -> bool:
    """A target is alone by nature, so there is no sum for its records to hide in."""
    return stage.to != "target"


def protected_stages(method: type[Method]) -> list[Stage]:
    return [stage for stage in method.server.declared_stages if is_protected(stage)]


def noisy_records(method: type[Method]) -> list[str]:
    """What a labelled client sends under an epsilon. Empty unless each stage returns one sum with a sensitivity."""
    stages = protected_stages(method)
    return [name for stage in stages for name in stage.returns] if all(map(_returns_one_bounded_sum, stages)) else []


def _returns_one_bounded_sum(stage: Stage) -> bool:
    records = list(stage.returns.values())
    return len(records) == 1 and records[0].reduce == "sum" and bool(records[0].sensitivity)


def can_be_masked(server: type[Server]) -> bool:
    """The sites must know what each stage returns, and the server half must not need their whole replies."""
    return not (takes_whole_replies(server) or makes_up_its_stages(server))


def masks_sum(settings: Settings, clients: int) -> bool:
    return bool(settings.secure_aggregation) and clients >= settings.min_group


def shares_noise(settings: Settings) -> bool:
    """Under `auto` each client adds all of it, so that its ε needs no trust in the others."""
    return settings.secure_aggregation is True


def masks_scores(settings: Settings, client: str) -> bool:
    """Whether not even the client's own figures may leave it."""
    are_wanted = SCORES in settings.clear or settings.study or client == settings.target
    return settings.secure_aggregation is True and not are_wanted


def threshold_for(clients: int, least: int) -> int:
    """How many must stay to the end of a masked sum. With a majority, the server cannot run two sums side by side."""
    return max(least, clients // 2 + 1)


def check_privacy(settings: Settings, method: type[Method]) -> None:
    known = {WEIGHTS, SCORES, *method.sends}
    if unknown := [name for name in settings.clear if name not in known]:
        raise UserError(
            f"`clear` names '{unknown[0]}', which {method.name} does not send. {suggest(unknown[0], known)}"
        )
    if not (settings.secure_aggregation is True or settings.epsilon):
        return
    if takes_whole_replies(method.server):
        raise UserError(
            f"{method.name} overrides `aggregate`, and so needs each client's own reply. "
            "Secure aggregation and differential privacy need stages that declare sums or means."
        )
    stages = protected_stages(method)
    if settings.epsilon:
        _check_noise(settings, method, stages)
    declared = {name for stage in method.server.declared_stages for name in stage.returns}
    gathered = {name: sent for stage in stages for name, sent in stage.returns.items() if sent.reduce == "gather"}
    gathered |= {name: sent for name, sent in method.sends.items() if name not in declared}
    for name, sent in gathered.items():
        if settings.epsilon or name not in settings.clear:
            raise UserError(
                f"{method.name} needs each client's own '{name}' ({sent.description}), which cannot be hidden in a "
                f"sum. To send it unmasked, use --set clear={name}; a real site must also say so in its site.toml."
            )


def _check_noise(settings: Settings, method: type[Method], stages: list[Stage]) -> None:
    if not noisy_records(method):
        raise UserError(
            f"{method.name} cannot run with an epsilon, since nothing bounds one image's part in what its clients "
            "send. Each stage must return one sum with a stated sensitivity. Plain federated averaging and the "
            "closed-form methods do that: `fedshift methods` names all that take an epsilon."
        )
    if (shares := math.fsum(stage.budget for stage in stages)) > 1 + _ROUNDING:
        raise UserError(f"The budgets of {method.name}'s stages must add up to at most 1, not {shares:g}.")
    if settings.calibration:
        raise UserError("Calibration would put exact counts into the model, so it cannot be used with an epsilon.")


def meanings_of(method: type[Method]) -> dict[str, str]:
    """What each record that may leave a client reveals."""
    sums = "sums over the features of its images"
    own = {name: sent.description for name, sent in method.sends.items()}
    return {WEIGHTS: "the weights that it has trained", SUMMARY: sums, CLASS_SUMS: f"{sums}, by class", **own}


def as_results(settings: Settings, ungrouped: tuple[str, ...], plan: MaskingPlan) -> dict[str, Any]:
    noisy = settings.epsilon is not None
    return {
        "secure_aggregation": bool(plan.masked) or settings.secure_aggregation is True,
        "epsilon": settings.epsilon,
        "delta": settings.delta if noisy else None,
        "unit": settings.privacy_unit if noisy else None,
        "statement": _statement(settings, ungrouped, plan),
    } | (
        {"unmasked": {record: list(clients) for record, clients in plan.unmasked.items()}} if settings.deployed else {}
    )


def _statement(settings: Settings, ungrouped: tuple[str, ...], plan: MaskingPlan) -> list[str]:
    lines = []
    outside = ["each site's domain and class names, its counts of images and the hash of its data"]
    if settings.secure_aggregation is True:
        lines.append(f"Secure aggregation: the server learned only sums over {settings.min_group} or more clients.")
        outside += [f"each client's {name}, which went unmasked" for name in settings.clear]
        outside += ["each site's own figures"] if settings.study else []
    elif plan.masked:
        lines.append(f"Secure aggregation: each masked sum was over {settings.min_group} or more clients.")
        outside += [f"the unmasked '{record}' of {some(clients, 10)}" for record, clients in plan.unmasked.items()]
        outside.append("each site's own figures")
    if settings.epsilon:
        lines.append(
            f"Differential privacy: the model and the sums behind it have ε = {settings.epsilon:g} and "
            f"δ = {settings.delta:g} for adding or removing one {settings.privacy_unit} at one site in this run."
        )
        if settings.privacy_unit == "group" and ungrouped:
            lines.append(
                f"There are images without groups in {', '.join(ungrouped)}. Each of them is a unit by itself."
            )
        if shares_noise(settings):
            lines.append("The clients shared the noise, so this ε holds only if none reveals its share to the server.")
        outside.append("the scores and the images that were scored")
    if plan.shares_sums and not settings.epsilon:
        outside.append("the total of the sums, which each site got")
    if settings.site_heads and settings.epsilon:
        outside.append("each site's own head")
    outside += find_scenario(settings.scenario).unprotected(settings)
    if lines and not settings.deployed:
        outside.append("this simulation's run folder, which holds the clients' own state")
    return [*lines, f"Outside this guarantee: {'; '.join(outside)}."] if lines else []
