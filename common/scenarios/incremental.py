"""Domains arrive one after another, and each is a task."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from fedshift.common.config.catalogue import entry
from fedshift.common.config.groups import Arrivals, Clients, Supervised
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.results.results_file import Accuracy, Results, TaskAccuracy
from fedshift.common.scenarios.base import Closing, Columns
from fedshift.common.scenarios.supervised import SupervisedScenario
from fedshift.common.text import some

_CLIENTS_PER_ROUND = 10
_WHERE_KNOWN = {"backward_transfer": "Backward transfer", "forward_transfer": "Forward transfer"}


def tasks_among(domains: Sequence[str], settings: Settings) -> tuple[str, ...]:
    return tuple(name for name in domains if name != settings.hold_out)


def incremental_figures(steps: Sequence[TaskAccuracy]) -> dict[str, float | None]:
    """Avg and Last of the pooled accuracies. Forgetting is the mean drop from its best of each earlier domain.

    A continued run may be unable to score earlier domains. If it can score none, its forgetting is unknown.
    """
    if not steps:
        return dict.fromkeys(("avg", "last", "forgetting"))
    final = steps[-1].per_domain
    earlier = [step.domain for step in steps[:-1] if step.domain in final]
    drops = [max(step.per_domain.get(name, 0) for step in steps) - final[name] for name in earlier]
    pooled = [step.pooled_accuracy for step in steps]
    without_drops = 0.0 if len(steps) == 1 else None
    forgetting = fmean(drops) if drops else without_drops
    return {"avg": fmean(pooled), "last": pooled[-1], "forgetting": forgetting}


def backward_transfer(steps: Sequence[TaskAccuracy]) -> float | None:
    """The mean change of each earlier domain's accuracy since its own task (arXiv:1706.08840, equation 3)."""
    final = steps[-1].per_domain if steps else {}
    earlier = [step for step in steps[:-1] if step.domain in final and step.domain in step.per_domain]
    return fmean(final[step.domain] - step.per_domain[step.domain] for step in earlier) if earlier else None


def forward_transfer(steps: Sequence[TaskAccuracy]) -> float | None:
    """The mean gain over the untrained network on each later domain, just before its task (equation 4 there)."""
    gains = []
    for before, step in pairwise(steps):
        if step.domain not in before.ahead or step.domain not in steps[0].untrained:
            return None
        gains.append(before.ahead[step.domain] - steps[0].untrained[step.domain])
    return fmean(gains) if gains else None


def _cell(step: TaskAccuracy, domain: str) -> str:
    if domain in step.ahead:
        return f"({step.ahead[domain]:.2f})"
    return f"{step.per_domain[domain]:.2f}" if domain in step.per_domain else ""


def _of_transfer(results: Results) -> list[str]:
    figures = {title: getattr(results, key) for key, title in _WHERE_KNOWN.items()}
    lines = ["   ".join(f"{title} {value:+.2f}" for title, value in figures.items() if value is not None)]
    if any(step.ahead for step in results.steps):
        lines.append("Figures in brackets are of domains that were yet to come. The pooled accuracy leaves them out.")
    if results.unseen_accuracy is not None:
        lines.append(f"{results.hold_out} never trained. Accuracy is {results.unseen_accuracy:.2f} there.")
    return list(filter(None, lines))


def _of_new_classes(step: TaskAccuracy, results: Results) -> str | None:
    task = results.domains.index(step.domain)
    new = [name for name, arrival in zip(results.classes, results.class_tasks, strict=False) if arrival == task]
    if not (task and new):
        return None
    figures = {"them": step.new_classes_accuracy, "the older classes": step.old_classes_accuracy}
    known = [f"{value:.2f} on {name}" for name, value in figures.items() if value is not None]
    return f"{step.domain} brought the classes {some(new)}." + (f" Accuracy then: {', '.join(known)}." if known else "")


class Incremental(SupervisedScenario):
    name = "incremental"
    groups = (Supervised, Clients, Arrivals)
    implied_by = ("init-from",)
    headline = ("avg", "last", "forgetting")
    between_domains = " > "
    short_trial = {"clients": 2, "clients-per-round": 2}

    def defaults(self, preset: str, dataset: str, asked: Callable[[str], Any]) -> dict[str, Any]:
        values = super().defaults(preset, dataset, asked)
        if str(asked("order")) == "2":
            if not entry(dataset).second_order:
                raise UserError(f"The dataset '{dataset}' has no second order. Give yours with --domains.")
            values["domains"] = entry(dataset).second_order
        return values

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if bool(settings.init_from) != bool(settings.earlier_domains):
            raise UserError("earlier-domains is read from the run in --init-from, and cannot be set by itself.")
        if settings.deal_classes and (settings.deployed or settings.init_from):
            raise UserError(
                "deal-classes is for a simulated benchmark in one run. Real domains bring their own classes."
            )
        if settings.hold_out and (settings.deployed or settings.deal_classes):
            raise UserError("An incremental run can hold a domain out only in a simulation, and without deal-classes.")
        are_scores_masked = settings.secure_aggregation is True and "scores" not in settings.clear
        if are_scores_masked and (settings.score_ahead or settings.hold_out):
            raise UserError("score-ahead and hold-out need each domain's scores, which are masked. Set clear=scores.")

    def as_methods_see(self, settings: Settings) -> Settings:
        return settings.model_copy(update={"domains": tasks_among(settings.domains, settings)})

    def settle(self, settings: Settings, chosen_in: Callable[[str], int]) -> Settings:
        sampled = settings.clients_per_round or _CLIENTS_PER_ROUND
        key = "clients-per-domain" if settings.clients_per_domain else "clients"
        clients = settings.clients_per_domain or settings.clients
        if sampled > clients and not settings.deployed:
            if settings.clients_per_round and chosen_in(key) <= chosen_in("clients-per-round"):
                raise UserError(f"clients-per-round={sampled} is more than {key}={clients}.")
            sampled = clients
        return settings.model_copy(update={"clients": clients, "clients_per_round": sampled})

    def task_domains(self, settings: Settings) -> dict[int, str]:
        return dict(list(enumerate(tasks_among(settings.domains, settings)))[len(settings.earlier_domains) :])

    def continued(self, run: Path, is_simulated: bool) -> dict[str, Any]:
        return {}

    def carried_scores(self, scores: list[Accuracy], domains: int) -> list[Accuracy]:
        return scores

    def ordered(self, domains: Sequence[str]) -> tuple[str, ...]:
        return tuple(domains)

    def task_names(self, domains: Sequence[str]) -> Sequence[str]:
        return domains

    def busy_clients(self, settings: Settings) -> int:
        return settings.clients_per_round or settings.clients

    def introduce(self, settings: Settings) -> str:
        in_turn = " > ".join(tasks_among(settings.domains, settings))
        return f"{in_turn}, with {settings.hold_out} held out" if settings.hold_out else in_turn

    def figures(self, settings: Settings, scores: list[Accuracy]) -> dict[str, Any]:
        steps = self._steps(settings, scores)
        figures = super().figures(settings, scores) | incremental_figures(steps)
        figures |= {"backward_transfer": backward_transfer(steps), "forward_transfer": forward_transfer(steps)}
        if settings.hold_out:
            figures |= {"hold_out": settings.hold_out, "domains": tasks_among(settings.domains, settings)}
            figures |= scores[-1].model_dump(include={"seen_accuracy", "unseen_accuracy"}) if scores else {}
        if settings.class_tasks:
            figures["class_tasks"] = settings.class_tasks
        if settings.init_from:
            figures |= settings.model_dump(include={"init_from", "earlier_domains"})
        return figures

    def conclude(self, results: Results, folder: Path) -> Closing:
        if not results.steps:
            return Closing("", [])
        table = [["after", *results.domains, "pooled"]]
        for step in results.steps:
            cells = [_cell(step, name) for name in results.domains]
            table.append([step.domain, *cells, f"{step.pooled_accuracy:.2f}"])
        closing = Closing(f"{results.method}: {results.scored_on} accuracy (%)", table)
        forgetting = "unknown" if results.forgetting is None else f"{results.forgetting:.2f}"
        closing.lines.append(f"Avg {results.avg:.2f}   Last {results.last:.2f}   Forgetting {forgetting}")
        closing.lines += _of_transfer(results)
        closing.lines += filter(None, (_of_new_classes(step, results) for step in results.steps))
        final = results.steps[-1].per_domain
        if final and (unscored := [name for name in results.domains if name not in final]):
            names = ", ".join(unscored)
            closing.warnings.append(f"Last leaves out {names}. To score an earlier domain, supply its test folder.")
        if results.dataset == "folder" and not results.earlier_domains:
            closing.lines.append("The domains came in turn. For sites that train together, use --scenario cross-silo.")
        return closing

    def table(self, rows: Sequence[Sequence[Results]]) -> tuple[str, list[Columns]]:
        def known(runs: Sequence[Results], key: str) -> list[float]:
            return [value for run in runs if (value := getattr(run, key)) is not None]

        rule = f"Pooled {rows[0][0].scored_on} accuracy (%) after each task's last round"
        further = _WHERE_KNOWN | {"unseen_accuracy": "Held out"}
        titles = {key: key.title() for key in self.headline}
        titles |= {key: title for key, title in further.items() if any(known(runs, key) for runs in rows)}
        return rule, [{title: known(runs, key) for key, title in titles.items()} for runs in rows]

    def is_partly_scored(self, results: Results) -> bool:
        lacks_a_domain = any(0 < len(step.per_domain) < number for number, step in enumerate(results.steps, 1))
        return lacks_a_domain or super().is_partly_scored(results)
