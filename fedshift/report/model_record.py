"""A model's record: what is behind it, in one place. Nothing here imports torch."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedshift.common.results.evidence import Evidence
from fedshift.common.results.history import Event
from fedshift.common.results.results_file import history_of, load_results
from fedshift.common.results.scores import Evaluation

_VERBS = {
    "trained": "trained on",
    "adapted": "adapted to",
    "withdrew": "withdrew",
    "set a threshold": "got a threshold at",
}


class ModelRecord(BaseModel):
    status: str
    backbone: str
    domains: list[str]  # whose images are in the model now
    sites: list[str]
    classes: list[str]
    history: list[Event]
    evaluation: Evaluation | None
    site_heads: list[str]  # the sites that `evaluation` scores with their own
    evidence: Evidence | None

    @classmethod
    def of(cls, folder: Path) -> Self:
        results = load_results(folder)
        history = history_of(folder)
        domains = dict[str, None]()
        sites = dict[str, None]()
        for event in (each for each in history if each.action != "set a threshold"):
            for present, names in ((domains, event.domains), (sites, event.sites)):
                for name in names:
                    if event.action == "withdrew":
                        present.pop(name, None)
                    else:
                        present[name] = None
        known = results.model_dump(include={"status", "backbone", "classes", "evaluation", "site_heads", "evidence"})
        return cls(**known, domains=list(domains), sites=list(sites), history=history)

    def describe(self) -> list[str]:
        """All but the table of scores."""
        lines = [f"Status: {self.status}", f"Backbone: {self.backbone}", f"Domains: {', '.join(self.domains)}"]
        if self.sites:
            lines.append(f"Sites: {', '.join(self.sites)}")
        lines += [f"Classes: {', '.join(self.classes)}", "History:"]
        lines += [f"  {number}. {describe_event(event)}" for number, event in enumerate(self.history, 1)]
        if self.evidence:
            lines += [*self.evidence.describe(), *self.evidence.warnings]
        title = "Scores, with each site's own head:" if self.site_heads else "Scores:"
        return [*lines, title if self.evaluation else "Scores: none. `fedshift evaluate` gives them."]


def describe_event(event: Event) -> str:
    what = ", ".join(event.domains) or "a part of its domains"
    parts = [f"{event.run}: {event.method} {_VERBS[event.action]} {what}"]
    if event.sites:
        parts.append(f"at {', '.join(event.sites)}")
    if event.absent:
        parts.append(f"without {', '.join(event.absent)}, which sent nothing")
    if event.classes:
        parts.append(f"{'removing' if event.action == 'withdrew' else 'adding'} the classes {', '.join(event.classes)}")
    if event.action == "trained":
        parts.append(_protection(event))
    return f"{'; '.join(parts)}; fedshift {', '.join(event.versions)}."


def _protection(event: Event) -> str:
    privacy = event.privacy
    used = ["secure aggregation"] if privacy.get("secure_aggregation") else []
    if privacy.get("epsilon"):
        used.append(f"ε = {privacy['epsilon']:g}, δ = {privacy['delta']:g} for each {privacy['unit']}")
    return f"with {' and '.join(used)}" if used else "without secure aggregation or differential privacy"
