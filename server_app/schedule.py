"""A scenario's side of the server: which tasks there are, and who takes part in a stage."""

from abc import ABC, abstractmethod

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.evaluation.tally import Tally
from fedshift.common.method import Stage, Turn
from fedshift.common.method.traffic import NEW_IMAGES_ONLY
from fedshift.common.protocol.roster import Roster
from fedshift.common.protocol.site_messages import SiteReport
from fedshift.common.results.results_file import Accuracy
from fedshift.common.training.seeds import generator
from fedshift.server_app.sites.agreement import SiteRoles


class Schedule(ABC):
    def __init__(self, settings: Settings, roster: Roster) -> None:
        self.settings, self.roster = settings, roster

    @staticmethod
    @abstractmethod
    def assign_roles(reports: dict[str, SiteReport], settings: Settings) -> SiteRoles:
        """The part of each real site."""

    @property
    @abstractmethod
    def tasks(self) -> tuple[str, ...]:
        """What each task is about."""

    @abstractmethod
    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        """The clients that each kind of stage reaches in this round."""

    def detailed(self, accuracy: Accuracy, tallies: dict[str, Tally]) -> Accuracy:
        """The accuracy, with whatever else the scenario makes of each client's counts."""
        return accuracy

    def recipients(self, stage: Stage, turn: Turn) -> dict[str, int]:
        """The clients, and how many images each has for the stage."""
        audiences = self.audiences(turn)
        if stage.to not in audiences:
            raise UserError(f"The stage '{stage.name}' goes to '{stage.to}', but here there is only {list(audiences)}.")
        sizes = self.images_for(stage, turn.task)
        return {name: sizes[name] for name in audiences[stage.to]}

    def images_for(self, stage: Stage, task: int) -> dict[str, int]:
        """How many each client would have for the stage."""
        return {m.name: (m.arrived if stage.to in NEW_IMAGES_ONLY else m.train)[task] for m in self.roster.members}

    def scorers(self, task: int) -> dict[str, int]:
        """The clients that hold test images, and how many."""
        return {member.name: member.scored[task] for member in self.roster.members if member.scored[task]}

    def scorers_ahead(self, task: int) -> dict[str, int]:
        """Likewise, of domains that the model has not learnt by the end of the task."""
        return {m.name: m.ahead[task] for m in self.roster.members if m.ahead and m.ahead[task]}

    def summarisers(self) -> dict[str, int]:
        """The clients that sum up their features for the evidence, and at most how many images each has."""
        members = self.roster.members
        return {
            member.name: max(member.train)
            for member in members
            if any(member.train) and member.name != self.roster.target
        }

    def learnt_from(self, client: str, task: int) -> tuple[str, ...]:
        """The domains that enter the model when this client trains in this task."""
        return (client,)

    def _draw(self, names: list[str], count: int | None, turn: Turn) -> list[str]:
        order = generator(self.settings.seed, "sample", turn.task, turn.round).permutation(len(names))
        return [names[place] for place in order[:count]]
