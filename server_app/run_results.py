"""Putting together what results.json says of a run."""

from dataclasses import dataclass, field
from typing import Any

from fedshift.common.config.config import Config
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.privacy.rules import as_results
from fedshift.common.results.history import Event
from fedshift.server_app.checkpoint import Progress
from fedshift.server_app.messaging.federation import Federation
from fedshift.server_app.schedule import Schedule


@dataclass
class RunResults:
    config: Config
    schedule: Schedule
    federation: Federation
    plan: MaskingPlan
    found: dict[str, Any] = field(default_factory=lambda: {"evaluation": None})  # of the final model
    trained: set[tuple[str, int]] = field(default_factory=set)  # the clients whose replies were used, with the task

    def note_who_trained(self, row: dict[str, Any]) -> None:
        """From a line of metrics.jsonl."""
        self.trained |= {(client, row["task"] - 1) for stage in row["stages"] for client in stage["clients"]}

    def warnings(self, progress: Progress) -> list[str]:
        """Those from before a resume too."""
        return list(dict.fromkeys([*progress.warnings, *self.federation.observer.warnings]))

    def as_json(self, status: str, progress: Progress) -> dict[str, Any]:
        method = self.config.method
        scenario = self.config.scenario
        results: dict[str, Any] = {"status": status, "method": method.name, "scenario": scenario.name}
        results |= self.config.settings.model_dump(include={"dataset", "preset", "backbone", "seed", "domains"})
        results |= self.schedule.roster.model_dump(include={"classes"}) | scenario.figures(
            self.config.settings, progress.scores
        )
        results |= progress.model_dump(include={"rounds", "seconds", "bytes_up", "bytes_down", "dropped_replies"})
        results |= {"bytes": progress.by_record, "scoring_bytes": progress.scoring_bytes}
        results |= {"withheld_images": sum(progress.withheld.values()), "devices": progress.devices}
        results |= {"unused_images": self.schedule.roster.account.lost, "warnings": self.warnings(progress)}
        results["fingerprints"] = {"training": progress.images, "listing": self.schedule.roster.account.listing}
        if progress.code:
            results["fingerprints"]["code"] = "+".join(progress.code)
        results["privacy"] = as_results(self.config.settings, self.schedule.roster.ungrouped, self.plan)
        results |= self.found
        results |= self.federation.facts()
        results["history"] = [event.model_dump() for event in (*progress.history, self._event(results, progress))]
        return results

    def _event(self, results: dict[str, Any], progress: Progress) -> Event:
        settings = self.config.settings
        used = {client for client, _ in self.trained}
        learnt = {name for client, task in self.trained for name in self.schedule.learnt_from(client, task)}
        asked = [
            member.name
            for member in self.schedule.roster.members
            if any(member.train) and self.federation.has_real_sites
        ]
        return Event(
            action="trained",
            run=self.federation.job.out.name,
            method=self.config.method.name,
            versions=sorted({*progress.versions, *results.get("site_versions", {}).values()}),
            domains=[
                name
                for name in settings.domains[len(settings.earlier_domains) :]
                if name in learnt and name != settings.hold_out
            ],
            sites=[name for name in asked if name in used],
            absent=[name for name in asked if name not in used],
            classes=[name for name in self.schedule.roster.classes if name not in settings.earlier_classes],
            privacy=results["privacy"],
        )
