"""The two schedules: how many tasks there are, who takes part in a stage, and which figures a run reports."""

from abc import ABC, abstractmethod
from statistics import fmean
from typing import Any

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.method import Stage, Turn
from fedshift.common.record.results import incremental_figures
from fedshift.common.roster import Roster
from fedshift.common.training.seeds import generator


class Schedule(ABC):
    def __init__(self, settings: Settings, roster: Roster) -> None:
        self.settings, self.roster = settings, roster

    @property
    @abstractmethod
    def tasks(self) -> tuple[str, ...]:
        """The domain that each task is about."""

    @abstractmethod
    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        """The clients that each kind of stage reaches in this round."""

    @abstractmethod
    def figures(self, scores: list[dict[str, Any]]) -> dict[str, Any]:
        """This scenario's part of results.json, from the scores at the end of each finished task."""

    def recipients(self, stage: Stage, turn: Turn) -> dict[str, int]:
        """The clients and their images. The largest comes first, so that no worker starts a long job last."""
        audiences = self.audiences(turn)
        if stage.to not in audiences:
            raise UserError(f"The stage '{stage.name}' goes to '{stage.to}', but here there is only {list(audiences)}.")
        sizes = {m.name: (m.arrived if stage.to == "arrivals" else m.train)[turn.task] for m in self.roster.members}
        return {name: sizes[name] for name in sorted(audiences[stage.to], key=lambda name: (-sizes[name], name))}

    def scorers(self, task: int) -> dict[str, int]:
        """The clients that hold test images, and how many."""
        return {member.name: member.scored[task] for member in self.roster.members if member.scored[task]}

    def _draw(self, names: list[str], count: int, turn: Turn) -> list[str]:
        order = generator(self.settings.seed, "sample", turn.task, turn.round).permutation(len(names))
        return [names[place] for place in order[:count]]


class IncrementalSchedule(Schedule):
    @property
    def tasks(self) -> tuple[str, ...]:
        return self.roster.domains

    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        present = [member.name for member in self.roster.members if member.train[turn.task]]
        arrivals = [member.name for member in self.roster.members if member.arrived[turn.task]]
        return {"sampled": self._draw(present, self.settings.clients_per_round, turn), "arrivals": arrivals}

    def figures(self, scores: list[dict[str, Any]]) -> dict[str, Any]:
        steps = [
            {"domain": domain, **score, "mean_accuracy": fmean(score["per_domain"].values())}
            for domain, score in zip(self.tasks, scores, strict=False)
        ]
        scored_on = "validation" if self.settings.validation else "test"
        return {"scored_on": scored_on, "steps": steps, **incremental_figures(steps)}


class AdaptationSchedule(Schedule):
    @property
    def tasks(self) -> tuple[str, ...]:
        return (str(self.roster.target),)

    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        sources = [member.name for member in self.roster.members if member.name != self.roster.target]
        return {"sources": sources, "one-source": self._draw(sources, 1, turn), "target": list(self.tasks)}

    def figures(self, scores: list[dict[str, Any]]) -> dict[str, Any]:
        return {"target": self.roster.target, "target_accuracy": scores[-1]["pooled_accuracy"] if scores else None}


SCHEDULES: dict[str, type[Schedule]] = {"incremental": IncrementalSchedule, "adaptation": AdaptationSchedule}
